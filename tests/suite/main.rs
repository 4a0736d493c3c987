//! Black-box tests of the `flotilla` binary. One binary holds them all, because linking is slow.

/// Makes a test for each fixture, out of an async function of the fixture's name and `arguments`.
macro_rules! for_each_fixture {
    ($(#[$attribute:meta])* $module:ident: $check:ident $arguments:tt) => {
        mod $module {
            for_each_fixture!(@test $(#[$attribute])* llama "llama" $check $arguments);
            for_each_fixture!(@test $(#[$attribute])* llama_published "llama.published" $check $arguments);
            for_each_fixture!(@test $(#[$attribute])* mistral "mistral" $check $arguments);
            for_each_fixture!(@test $(#[$attribute])* qwen2 "qwen2" $check $arguments);
            for_each_fixture!(@test $(#[$attribute])* qwen2_published "qwen2.published" $check $arguments);
            for_each_fixture!(@test $(#[$attribute])* qwen3 "qwen3" $check $arguments);
        }
    };
    (@test $(#[$attribute:meta])* $name:ident $fixture:literal $check:ident ($($argument:expr),*)) => {
        #[tokio::test]
        $(#[$attribute])*
        async fn $name() {
            super::$check($fixture, $($argument),*).await;
        }
    };
}

mod accuracy;
mod api;
mod bad_input;
mod cancellation;
mod checkpoints;
mod clients;
mod cluster;
mod commands;
mod failure;
mod gpu;
mod grpc;
mod routing;
mod sampling;
mod security;
mod start_up;
mod telemetry;
mod templates;
mod text;
