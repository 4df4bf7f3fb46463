"""Voxel grids, boxes and the interface of 3D detectors, which receive a field as a voxel grid."""
