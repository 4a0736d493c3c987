//! Generates the etcd client with protox, so that a build needs no `protoc`.

use std::error::Error;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=src/store/etcd/etcd.proto");
    let descriptors = protox::compile(["etcd.proto"], ["src/store/etcd"])?;
    Ok(tonic_prost_build::configure().build_server(false).build_transport(false).compile_fds(descriptors)?)
}
