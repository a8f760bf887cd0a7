"""Tables, problem folders, atomic writes and other libraries' models."""
