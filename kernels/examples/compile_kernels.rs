//! Compiles every CUDA kernel for Ampere and Hopper. It needs NVRTC, but no GPU.

use std::process::ExitCode;

fn main() -> ExitCode {
    for capability in [80, 90] {
        match flotilla_kernels::cuda::compile_catalog(capability) {
            Ok(programs) => println!("compiled {programs} programs for compute capability {capability}"),
            Err(error) => {
                eprintln!("{error}");
                return ExitCode::FAILURE;
            }
        }
    }
    ExitCode::SUCCESS
}
