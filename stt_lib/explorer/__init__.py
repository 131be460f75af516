"""Search a directory interactively in JupyterLab."""
