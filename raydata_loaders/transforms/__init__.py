"""The work that loaders do, as callables for `Dataset.map_batches` on a plain Dataset.

Under `DataConfig` or in a loader, those that draw at random do so by the seed, the epoch and the sample's id. On Ray's
executor they draw afresh, unless `seed=` and `epoch=` pin them to a loader's draws.
"""

from raydata_loaders.transforms.bucket import Bucket
from raydata_loaders.transforms.crop import Crop
from raydata_loaders.transforms.mask import CutAndMask, decode_bytes, encode_bytes
from raydata_loaders.transforms.mask_tokens import MaskTokens
from raydata_loaders.transforms.mel import LogMel
from raydata_loaders.transforms.normalize import Normalize
from raydata_loaders.transforms.spec_augment import SpecAugment

__all__ = [
    "Bucket",
    "Crop",
    "CutAndMask",
    "LogMel",
    "MaskTokens",
    "Normalize",
    "SpecAugment",
    "decode_bytes",
    "encode_bytes",
]
