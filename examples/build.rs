//! Generates the gRPC code. `protox` reads the schema, so `protoc` is not needed.

use std::{env, error::Error, fs, path::Path};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let schema = protox::compile(["shop.proto"], ["proto"])?;
    fs::write(Path::new(&env::var("OUT_DIR")?).join("shop.bin"), schema.encode_to_vec())?;
    tonic_prost_build::configure().compile_fds(schema)?;
    Ok(())
}
