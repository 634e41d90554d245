//! Generates Rust from the compiled schema, which is committed so that no `capnp` is needed.

use std::error::Error;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    const SCHEMA: &str = "schema/sateen.bin";
    println!("cargo::rerun-if-changed={SCHEMA}");
    capnpc::codegen::CodeGenerationCommand::new()
        .output_directory(env::var("OUT_DIR")?)
        .run(fs::read(SCHEMA)?.as_slice())?;
    Ok(())
}
