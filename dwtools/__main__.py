from dwtools.cli import main

main()
