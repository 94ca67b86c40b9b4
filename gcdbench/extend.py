"""Everything that a plugin imports: the base classes, the types that their hooks get, and the methods."""

from pydantic import Field

from gcdbench.components.addons.base import Addon
from gcdbench.components.backbones.base import Architecture, Backbone, BackboneParams
from gcdbench.components.clustering.kmeans import kmeans
from gcdbench.components.estimators.base import Estimator, EstimatorParams
from gcdbench.components.evaluators.base import Evaluator
from gcdbench.components.ffn.base import FFN, Context, FFNOutput, FFNParams, MaskParams
from gcdbench.components.heads import Prototypes, projection_mlp
from gcdbench.components.network.encoder import Encoder
from gcdbench.components.network.inputs import Inputs
from gcdbench.components.network.tail import Encoded
from gcdbench.components.precision import full_precision
from gcdbench.components.readers import EmbeddingParams
from gcdbench.components.upstream import Upstream, UpstreamData
from gcdbench.config.parents import ChildParams
from gcdbench.core.papers import Paper
from gcdbench.core.registry import ComponentSpec, register
from gcdbench.core.settings import Location, NotInKey
from gcdbench.data.augmentations.base import Augmentation
from gcdbench.data.augmentations.crop import Crop
from gcdbench.data.datasets.base import Dataset, DatasetParams, Listing
from gcdbench.data.images import Picture
from gcdbench.methods.base import Batch, Epoch, Method, Setup, Term, Turn
from gcdbench.methods.cms import CMS
from gcdbench.methods.debgcd import DebGCD
from gcdbench.methods.frozen import Frozen
from gcdbench.methods.gcd import GCD
from gcdbench.methods.happy import Happy
from gcdbench.methods.hypcd.gcd import HypGCD
from gcdbench.methods.hypcd.selex import HypSelEx
from gcdbench.methods.hypcd.simgcd import HypSimGCD
from gcdbench.methods.legogcd import LegoGCD
from gcdbench.methods.params import ContrastiveParams
from gcdbench.methods.protogcd import ProtoGCD
from gcdbench.methods.selex import SelEx
from gcdbench.methods.simgcd import SimGCD
from gcdbench.methods.sptnet import SPTNet

__all__ = [
    "CMS",
    "FFN",
    "GCD",
    "Addon",
    "Architecture",
    "Augmentation",
    "Backbone",
    "BackboneParams",
    "Batch",
    "ChildParams",
    "ComponentSpec",
    "Context",
    "ContrastiveParams",
    "Crop",
    "Dataset",
    "DatasetParams",
    "DebGCD",
    "EmbeddingParams",
    "Encoded",
    "Encoder",
    "Epoch",
    "Estimator",
    "EstimatorParams",
    "Evaluator",
    "FFNOutput",
    "FFNParams",
    "Field",
    "Frozen",
    "Happy",
    "HypGCD",
    "HypSelEx",
    "HypSimGCD",
    "Inputs",
    "LegoGCD",
    "Listing",
    "Location",
    "MaskParams",
    "Method",
    "NotInKey",
    "Paper",
    "Picture",
    "ProtoGCD",
    "Prototypes",
    "SPTNet",
    "SelEx",
    "Setup",
    "SimGCD",
    "Term",
    "Turn",
    "Upstream",
    "UpstreamData",
    "full_precision",
    "kmeans",
    "projection_mlp",
    "register",
]
