"""Pretrained vision transformers. These modules also run on Python 3.12, which GPU images still have."""
