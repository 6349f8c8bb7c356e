"""Name the restoration networks that we lack, by a tensor that each has. The first match counts."""

import re
from collections.abc import Iterable

_SIGNS = {
    "ESRGAN+": r"RDB1\.conv1x1\.weight",
    "MM-RealSR": r"dd_embed\.0\.weight",
    "SPSR": r"f_HR_conv1\.0\.weight",
    "ATD": r"residual_group\.layers\.0\.attn_atd\..*",
    "HAT": r"residual_group\.blocks\.0\.conv_block\.cab\..*",
    "CRAFT": r"residual_group\.hf_blocks\..*",
    "SRFormer": r"residual_group\.blocks\.0\.attn\.kv\.weight",
    "Swin2SR": r"residual_group\.blocks\.0\.attn\.logit_scale",
    "SwinIR": r"layers\.0\.residual_group\.blocks\.0\.norm1\.weight",
    "DRCT": r"layers\.0\.swin1\..*",
    "GRL": r"blocks\.0\.attn\.stripe_attn\..*",
    "DAT": r"layers\.0\.blocks\.0\.attn\.channel_interaction\..*",
    "RGT": r"layers\.0\.blocks\.0\.attn\.attns\..*",
    "FDAT": r"groups\.0\.blocks\.0\.n1\.weight",
    "OmniSR": r"residual_layer\.0\.residual_layer\..*",
    "PLKSR or RealPLKSR": r"feats\.1\.channel?_mixer\..*",
    "SAFMN": r"safm\.mfr\.0\.weight",
    "SPANPlus": r"feats\.1\.block_1\.c1_r\..*",
    "MoSR": r"gblocks\.0\.weight",
    "MoESR": r"in_to_dim\.weight",
    "SeemoRe": r"body\.0\.local_block\..*",
    "DITN": r"UFONE\.0\..*",
    "DCTLSA": r"B6\.body\.0\.transformer_body\..*",
    "Real-CUGAN": r"unet1\.conv1\.conv\.0\.weight",
    "Swift-SRGAN": r"initial\.cnn\.depthwise\.weight",
    "AuraSR": r"final_res_block\.block1\.proj\.weights",
    "RCAN": r"body\.0\.(body\.0\.body\.3\.conv_du|residual_group\.0\.rcab)\..*",
    "IPT": r"body\.encoder\.layers\.0\.self_attn\.in_proj_weight",
    "EDSR or SRResNet": r"body\.0\.(conv1|body\.0)\.weight",
    "SCUNet": r"m_down1\.0\.trans_block\..*",
    "FBCNN": r"qf_pred\.0\..*",
    "DRUNet": r"m_body\.0\.res\.0\.weight",
    "KBNet": r"attgamma",
    "NAFNet": r"middle_blks\.0\.sca\.1\.weight",
    "Uformer": r"encoderlayer_0\.blocks\..*",
    "FFTformer": r"encoder_level1\.0\.ffn\.fft",
    "Restormer": r"encoder_level1\.0\.attn\.temperature",
    "MixDehazeNet": r"layer1\.blocks\.0\.Wg\..*",
    "Retinexformer": r"body\.0\.estimator\..*",
    "HVI-CIDNet": r"HVE_block0\..*",
    "LaMa": r"model\.1\.bn_l\.running_mean",
    "GFPGAN": r"stylegan_decoder\.style_mlp\..*",
    "DnCNN": r"model\.32\.weight",
    "RestoreFormer": r"mid\.attn_1\.norm1\.weight",
    "CodeFormer": r"idx_pred_layer\..*",
}


def name_of(tensors: Iterable[str]) -> str | None:
    lines = "\n".join(tensors)
    return next((name for name, sign in _SIGNS.items() if re.search(rf"(^|\.){sign}$", lines, re.MULTILINE)), None)
