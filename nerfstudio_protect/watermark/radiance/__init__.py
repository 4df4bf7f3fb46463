"""The radiance watermark: a smooth pseudorandom color field, detected in renders by comparison with the original."""
