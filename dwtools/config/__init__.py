"""What users write down: the project folder, YAML files, connections and options."""
