"""`graftrl new-plugin`: writes a package that is a working plugin."""
