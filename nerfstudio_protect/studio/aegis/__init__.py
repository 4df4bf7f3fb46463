"""The aegis-nerfacto method."""
