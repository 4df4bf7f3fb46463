"""TOML presets for `watermark.learned.design.Design`."""
