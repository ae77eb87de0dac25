"""What a diffusers pipeline does, found by calling it with stand-ins for its large models, on the CPU.

    checkpoint.py     its files, and the pipeline made of them
    stand_ins.py      models of the real classes that have no weights
    calls.py          one watched call, and the arguments with which a call goes through
    conditioning.py   what the denoiser is given of a caption
    limits.py         where a caption is cut
    padding.py        whether it can do without the masked rows of that
    latents.py        how the denoiser's latents differ from the VAE's
    batching.py       with real text encoders: a call for each caption, and one batch for each encoder
    survey.py         all of that, for each pipeline of the library

All but checkpoint.py import torch.
"""
