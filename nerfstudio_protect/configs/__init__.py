"""TOML presets for `aegis.recipe.Recipe`."""
