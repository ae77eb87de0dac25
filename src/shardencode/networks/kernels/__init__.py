"""Triton kernels for contiguous N x H x W x C maps. They compute in fp32, whatever the maps hold.

None uses atomics, and an image's work is divided by its own size alone, so no value depends on the rest of the batch.
Grids have one axis, since the others end at 65,535. Offsets of tiles are 64-bit, and only those within a tile 32-bit.
"""
