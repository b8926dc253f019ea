"""Amends diffusers' models for packed layers. Importing this does it."""

from diffusers.models.modeling_utils import ModelMixin

from qsdk._integrations import pretrained
from qsdk._integrations.diffusers.quantizer import LIBRARY

pretrained.amend(ModelMixin, LIBRARY)
