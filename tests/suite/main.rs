//! Black-box tests of the `flotilla` binary. One binary holds them all, because linking is slow.

/// Makes a module with a test for each of these fixtures, out of an async function of its name and `arguments`.
macro_rules! for_fixtures {
    ($attributes:tt $module:ident: $check:ident $arguments:tt; $($name:ident $fixture:literal)*) => {
        mod $module {
            $(for_fixtures!(@test $attributes $name $fixture $check $arguments);)*
        }
    };
    (@test [$(#[$attribute:meta])*] $name:ident $fixture:literal $check:ident ($($argument:expr),*)) => {
        #[tokio::test]
        $(#[$attribute])*
        async fn $name() {
            super::$check($fixture, $($argument),*).await;
        }
    };
}

/// For Llama and the families closest to it.
macro_rules! for_each_fixture {
    ($(#[$attribute:meta])* $module:ident: $check:ident $arguments:tt) => {
        for_fixtures!([$(#[$attribute])*] $module: $check $arguments;
            llama "llama" llama_published "llama.published" mistral "mistral"
            qwen2 "qwen2" qwen2_published "qwen2.published" qwen3 "qwen3");
    };
}

/// For the other families without experts.
macro_rules! for_each_dense_fixture {
    ($(#[$attribute:meta])* $module:ident: $check:ident $arguments:tt) => {
        for_fixtures!([$(#[$attribute])*] $module: $check $arguments;
            minicpm "minicpm" minicpm3 "minicpm3" minicpm3_published "minicpm3.published"
            olmo "olmo" olmo2 "olmo2" phi3small "phi3small" qwen "qwen" qwen3_5_text "qwen3_5_text");
    };
}

macro_rules! for_each_expert_fixture {
    ($(#[$attribute:meta])* $module:ident: $check:ident $arguments:tt) => {
        for_fixtures!([$(#[$attribute])*] $module: $check $arguments;
            deepseek_v2 "deepseek_v2" deepseek_v2_published "deepseek_v2.published"
            deepseek_v3 "deepseek_v3" deepseek_v3_published "deepseek_v3.published"
            dots1 "dots1" ernie4_5_moe "ernie4_5_moe" granitemoe "granitemoe" llama4_text "llama4_text"
            mixtral "mixtral" olmoe "olmoe" qwen2_moe "qwen2_moe"
            qwen3_moe "qwen3_moe" qwen3_moe_published "qwen3_moe.published" qwen3_5_moe_text "qwen3_5_moe_text");
    };
}

/// One for each vision-language family.
macro_rules! for_each_vision_fixture {
    ($(#[$attribute:meta])* $module:ident: $check:ident $arguments:tt) => {
        for_fixtures!([$(#[$attribute])*] $module: $check $arguments;
            qwen2_vl "qwen2_vl" qwen2_5_vl "qwen2_5_vl" qwen3_vl "qwen3_vl" qwen3_5 "qwen3_5" qwen3_5_moe "qwen3_5_moe"
            qwen3_vl_moe "qwen3_vl_moe" dots_ocr "dots_ocr" dots_vlm "dots_vlm" mllama "mllama" llama4 "llama4");
    };
}

macro_rules! for_each_vision_twin {
    ($(#[$attribute:meta])* $module:ident: $check:ident $arguments:tt) => {
        for_fixtures!([$(#[$attribute])*] $module: $check $arguments;
            qwen2_vl "qwen2_vl.published" qwen2_5_vl "qwen2_5_vl.published" qwen2_5_vl_prefixed "qwen2_5_vl.prefixed"
            qwen3_vl "qwen3_vl.published" qwen3_5_moe "qwen3_5_moe.published");
    };
}

macro_rules! for_each_quantised_fixture {
    ($(#[$attribute:meta])* $module:ident: $check:ident $arguments:tt) => {
        for_fixtures!([$(#[$attribute])*] $module: $check $arguments;
            fp8_block "fp8_block" fp8_tensor "fp8_tensor" compressed_fp8 "compressed_fp8"
            compressed_int4 "compressed_int4" gptq "gptq" gptq_v2 "gptq_v2" awq "awq" nf4 "nf4" nf4_tower "nf4_tower"
            nvfp4 "nvfp4" gguf_llama "gguf_llama" gguf_qwen2 "gguf_qwen2" gguf_qwen3_moe "gguf_qwen3_moe"
            compressed_int8 "compressed_int8" gptq_symmetric "gptq_symmetric"
            rounded_fp8 "rounded_fp8" rounded_int4 "rounded_int4");
    };
}

macro_rules! for_each_draft {
    ($(#[$attribute:meta])* $module:ident: $check:ident $arguments:tt) => {
        for_fixtures!([$(#[$attribute])*] $module: $check $arguments;
            qwen2_eagle "qwen2_eagle" llama_eagle3 "llama_eagle3" qwen3_5_mtp "qwen3_5_mtp");
    };
}

mod accuracy;
mod adapters;
mod api;
mod bad_input;
mod cancellation;
mod checkpoints;
mod clients;
mod cluster;
mod commands;
mod embeddings;
mod failure;
mod families;
mod gpu;
mod grpc;
mod limits;
mod priority;
mod quantisation;
mod recurrent;
mod routing;
mod sampling;
mod security;
mod speculation;
mod start_up;
mod structured;
mod telemetry;
mod templates;
mod text;
mod tokenizers;
mod tools;
mod vision;
