//! Generates the crate with protox, so that a build needs no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

const PUBLIC: &[&str] = &["flotilla/v1/inference.proto"];
const INTERNAL: &[&str] = &["flotilla/internal/coordinator.proto", "flotilla/internal/worker.proto"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=flotilla");
    let public = protox::compile(PUBLIC, ["."])?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("public_descriptors.bin"), public.encode_to_vec())?;
    tonic_prost_build::configure().compile_fds(public)?;
    tonic_prost_build::configure()
        .boxed(".flotilla.internal.Command.kind.load")
        .bytes(".flotilla.internal.Content.data")
        .bytes(".flotilla.internal.SupplyRequest.data")
        .compile_fds(protox::compile(INTERNAL, ["."])?)?;
    Ok(())
}
