"""Models, pipelines and viewer controls for nerfstudio."""
