"""The code repository: code systems and the maps between them, with a version for each release."""
