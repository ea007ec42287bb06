import string

import pytest


@pytest.fixture(scope="session")
def tiny_unclip(tmp_path_factory):
    """The real pipeline with random weights. Its image vectors are 16 wide, as the tiny SigLIP's are."""
    diffusers = pytest.importorskip("diffusers")
    import torch
    import transformers

    torch.manual_seed(0)
    symbols = [*(letter + end for letter in string.ascii_lowercase for end in ("", "</w>")), "<|startoftext|>"]
    vocabulary = {symbol: number for number, symbol in enumerate([*symbols, "<|endoftext|>"])}
    small = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    ids = {"vocab_size": len(vocabulary), "bos_token_id": len(symbols) - 1, "eos_token_id": len(symbols)}
    pipeline = diffusers.StableUnCLIPImg2ImgPipeline(
        feature_extractor=transformers.CLIPImageProcessor(size=16, crop_size=16),
        image_encoder=transformers.CLIPVisionModelWithProjection(
            transformers.CLIPVisionConfig(projection_dim=16, image_size=16, patch_size=8, **small)
        ),
        image_normalizer=diffusers.StableUnCLIPImageNormalizer(embedding_dim=16),
        image_noising_scheduler=diffusers.DDPMScheduler(beta_schedule="squaredcos_cap_v2"),
        tokenizer=transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=24),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**ids, **small)),
        unet=diffusers.UNet2DConditionModel(
            sample_size=8,
            block_out_channels=(8,),
            down_block_types=("CrossAttnDownBlock2D",),
            up_block_types=("CrossAttnUpBlock2D",),
            layers_per_block=1,
            norm_num_groups=2,
            attention_head_dim=2,
            cross_attention_dim=16,
            class_embed_type="projection",
            projection_class_embeddings_input_dim=32,
        ),
        scheduler=diffusers.DDIMScheduler(prediction_type="v_prediction", clip_sample=False, steps_offset=1),
        vae=diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2),
    )
    folder = tmp_path_factory.mktemp("models") / "unclip"
    pipeline.save_pretrained(folder)
    return f"local-dir:{folder}"


@pytest.fixture
def nearest_run(image_run):
    """Without a target, which distilling the pool does not need."""
    settings = {key: value for key, value in image_run.items() if key != "target.path"}
    settings |= {f"hygiene.{name}": False for name in ("duplicates", "captions", "test_copies")}
    return settings | {"synthesize.pairs": 4, "synthesize.decoder": "nearest"}


@pytest.fixture
def unclip_run(nearest_run, tiny_unclip):
    decoder = {"decoder": "unclip", "model": tiny_unclip, "steps": 2, "image_size": 32, "batch_size": 3}
    return nearest_run | {f"synthesize.{key}": value for key, value in decoder.items()}
