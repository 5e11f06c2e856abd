"""The shapes of the checkpoints that the bundled files name, so that they can be planned offline."""

from mstar.models.cosmos3.architecture import PipelineConfig, Shapes, SoundConfig, TransformerConfig
from mstar.models.diffusion.wan.config import VaeConfig

WAN_VAE = VaeConfig(
    base_dim=160,
    decoder_base_dim=256,
    z_dim=48,
    is_residual=True,
    in_channels=12,
    patch_size=2,
    scale_factor_spatial=16,
)
NANO = TransformerConfig(sound_gen=True, sound_dim=64, action_gen=True, action_dim=64)
SUPER = NANO.model_copy(
    update={
        "num_hidden_layers": 64,
        "hidden_size": 5120,
        "intermediate_size": 25600,
        "num_attention_heads": 64,
    }
)

PUBLISHED = {
    "nvidia/Cosmos3-Nano": Shapes(PipelineConfig(), NANO, WAN_VAE, SoundConfig()),
    "nvidia/Cosmos3-Nano-Policy-DROID": Shapes(PipelineConfig(), NANO, WAN_VAE, None),
    "nvidia/Cosmos3-Super": Shapes(PipelineConfig(), SUPER, WAN_VAE, SoundConfig()),
}

TINY = Shapes(
    PipelineConfig(enable_safety_checker=False),
    TransformerConfig(
        num_hidden_layers=2,
        hidden_size=128,
        intermediate_size=384,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=16,
        vocab_size=384,
        sound_gen=True,
        sound_dim=8,
        action_gen=True,
        action_dim=64,
    ),
    WAN_VAE.model_copy(update={"base_dim": 8, "decoder_base_dim": 8, "num_res_blocks": 1}),
    SoundConfig(vocoder_input_dim=8, dec_dim=4),
)
