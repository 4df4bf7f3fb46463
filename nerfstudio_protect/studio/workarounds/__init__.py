"""Workarounds for nerfstudio 1.1.5. Each module names the upstream line that needs it."""
