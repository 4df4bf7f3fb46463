"""The differentiable splat rasterizer.

`differentiable.rasterise` is the torch entry point. It uses gsplat on CUDA, and otherwise the numba kernels behind
`cpu.Frame`. `twin` is the reference implementation in plain torch. Only those two modules import torch.

The conventions are gsplat's: cameras look along +z with y down, and pixel centers are at half-integers. A footprint is
the 2D projection of a Gaussian. A name that starts with `d_` is the gradient of the loss with respect to that value.
"""
