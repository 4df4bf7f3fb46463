"""A second verifier, written from docs/formats.md alone. It imports nothing from the package."""

import base64
import hashlib
import hmac
import itertools
import json
import math
import struct
import zipfile

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from plyfile import PlyData

QUANTIZATION_STEPS = np.array([0.14, 0.14, 1 / 15, 0.065, 0.065, 0.065])
TABLE_SIZE = 131072


def compute_sha256(*parts):
    return hashlib.sha256(b"".join(parts)).digest()


def encrypt_block(key, block):
    return Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(block)


def read_columns(path, names):
    vertices = PlyData.read(path, mmap=False)["vertex"]
    return np.column_stack([vertices[name] for name in names.split()]).astype(np.float64)


def read_carriers(path):
    c, b, a = np.sort(read_columns(path, "scale_0 scale_1 scale_2")).T
    opacities = 1 / (1 + np.exp(-read_columns(path, "opacity")))
    return np.column_stack([a - b, np.minimum(b - c, 8), opacities, read_columns(path, "f_dc_0 f_dc_1 f_dc_2")])


def find_marked_cells(path, offsets):
    """Return the distinct cells of the Gaussians that lie at cell centers."""
    coordinates = read_carriers(path) / QUANTIZATION_STEPS - offsets
    is_centered = np.delete(np.abs(coordinates - np.rint(coordinates)), 2, axis=1).max(axis=1) < 0.01
    indices = np.rint(coordinates[is_centered]).astype(int) % 64
    return sorted({*(indices[:, :3] @ [4096, 64, 1]).tolist(), *(262144 + indices[:, 3:] @ [4096, 64, 1]).tolist()})


def compute_log10_p(votes):
    """Return Hoeffding's bound for a list of boolean votes."""
    return -(max(0, 2 * sum(votes) - len(votes)) ** 2) / (2 * max(1, len(votes))) / math.log(10)


class MasterKey:
    """The functions of the section "Key"."""

    def __init__(self, path):
        self.record = json.loads(path.read_text())

    def derive_bytes(self, purpose):
        return hmac.digest(bytes.fromhex(self.record["secret"]), purpose.encode(), "sha256")

    def derive_block(self, purpose, value, tweak=0):
        return struct.unpack("<QQ", encrypt_block(self.derive_bytes(purpose), struct.pack("<QQ", value, tweak)))

    def derive_uniform(self, purpose, count):
        return np.array([((self.derive_block(purpose, i)[0] >> 12) + 0.5) / 2**52 for i in range(count)])

    def derive_payload(self, message):
        return int.from_bytes(self.derive_bytes(f"message {message}")[:8], "big")

    def derive_offsets(self):
        return self.derive_uniform("lattice offsets", 6) * [1, 1, 0.4, 1, 1, 1] + [0.25, 0.25, -0.2, 0, 0, 0]


class Claim:
    """An authenticated claim with one mark. The constructor raises if a signature or a commitment is invalid."""

    def __init__(self, path):
        with zipfile.ZipFile(path) as archive:
            manifest_bytes, signature, page = map(archive.read, ("claim.json", "claim.sig", "evidence.html"))
        self.manifest = json.loads(manifest_bytes)
        public_bytes = bytes.fromhex(self.manifest["public_key"])
        public_key = Ed25519PublicKey.from_public_bytes(public_bytes)
        public_key.verify(signature, b"nerfstudio-protect claim\0" + manifest_bytes)
        assert compute_sha256(page).hex() == self.manifest["evidence_sha256"]

        (mark,) = self.manifest["marks"]
        self.entry = mark["entry"]
        self.statement = json.loads(self.entry["statement"])
        assert json.dumps(self.statement, separators=(",", ":")) == self.entry["statement"]
        assert self.statement["public_key"] == self.manifest["public_key"]
        signed_bytes = b"nerfstudio-protect entry\0" + self.entry["statement"].encode()
        public_key.verify(bytes.fromhex(self.entry["signature"]), signed_bytes)
        self.buyer = self.entry["buyer"]["message"]
        salt = base64.b64decode(self.entry["buyer"]["salt"])
        assert compute_sha256(salt, self.buyer.encode()).hex() == self.statement["buyer_commitment"]

        self.seed, self.offsets = bytes.fromhex(mark["seed"]), np.array(self.manifest["lattice_offsets"], "<f4")
        self.prefix = b"nerfstudio-protect format 2" + public_bytes + self.offsets.tobytes()
        assert compute_sha256(self.prefix, b"commitment\0", self.seed).hex() == self.statement["seed_commitment"]

    def compute_imprint(self, timestamp):
        """Return the message imprint that the token of `timestamp` must contain."""
        node = compute_sha256(b"\0", self.entry["statement"].encode())
        for side, encoded_sibling in timestamp["path"]:
            sibling = base64.b64decode(encoded_sibling)
            node = compute_sha256(b"\1", *((sibling, node) if side == "left" else (node, sibling)))
        return compute_sha256(node)

    def derive_block(self, purpose, index, context=b""):
        block = int.from_bytes(self.seed, "little") ^ index
        key = compute_sha256(self.prefix, purpose.encode(), b"\0", context)
        return int.from_bytes(encrypt_block(key, block.to_bytes(16, "little")), "little") ^ block

    def compute_native_log10_p(self, suspect_path):
        cells = find_marked_cells(suspect_path, self.offsets)
        return compute_log10_p([self.derive_block("lattice proof", cell // 128) >> cell % 128 & 1 for cell in cells])

    def compute_radiance_field(self, original_path):
        """Return the color offset at each Gaussian of the original."""
        digest = compute_sha256(original_path.read_bytes())
        assert digest.hex() == self.statement["source_sha256"]
        key = b"".join(self.derive_block("radiance signs", index, digest).to_bytes(16, "little") for index in (0, 1))
        keystream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor().update(bytes(49152))
        signs = 2.0 * np.unpackbits(np.frombuffer(keystream, np.uint8)).reshape(3, TABLE_SIZE).T - 1
        multipliers = np.array(struct.unpack("<4I", compute_sha256(b"radiance nodes", digest)[:16])) % TABLE_SIZE | 1

        means = read_columns(original_path, "x y z")
        distances = np.linalg.norm(means - compute_median(means), axis=1)
        radius = compute_median(distances)
        log2_size = compute_median(read_columns(original_path, "scale_0 scale_1 scale_2").max(axis=1)) / math.log(2)
        log2_cell_size, field = math.log2(radius / 8), np.zeros_like(means)
        for level, (power, luma_fraction) in enumerate([(0.17, 0.35), (0.35, 0.45), (0.32, 0.6), (0.16, 0.7)]):
            octave = round(level / 3 * np.clip(log2_cell_size - 2 - log2_size, 3, 6))
            beta = 1 / (1 + 4.5 * 2.0 ** -np.clip(round(log2_cell_size) - octave - log2_size, -30, 30)) + 0.07
            amplitude = 10 ** (-53 / 20) * math.sqrt(power / ((2 / 3) ** 3 * beta))
            mixing = math.sqrt(3 * luma_fraction) / 3 + math.sqrt(1.5 * (1 - luma_fraction)) * (np.eye(3) - 1 / 3)
            exponents = np.rint(log2_cell_size + np.log2(np.maximum(1, distances / (1.5 * radius)))) - octave
            coordinates = means / 2.0 ** exponents[:, None]
            for corner in itertools.product((0, 1), repeat=3):
                nodes = np.floor(coordinates) + corner
                entries = np.column_stack([nodes, exponents]).astype(int) @ multipliers % TABLE_SIZE
                field += (1 - np.abs(coordinates - nodes)).prod(axis=1)[:, None] * signs[entries] @ mixing * amplitude
        brightness = read_base_colors(original_path).mean(axis=1, keepdims=True)
        return (0.6 + 0.4 * np.clip((0.5 - np.abs(brightness - 0.5)) / 0.12, 0, 1)) * field


def read_base_colors(path):
    return 0.5 + 0.28209479 * read_columns(path, "f_dc_0 f_dc_1 f_dc_2")


def compute_median(values):
    return np.sort(values, axis=0)[len(values) // 2]
