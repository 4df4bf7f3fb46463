"""The splat watermark: keys, ledger, embedding and verification."""
