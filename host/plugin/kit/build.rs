//! Lists the SDK and the WIT for `include!`, so that the binary alone can start a project.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let root = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("../../..");
    let mut pending =
        Vec::from(["plugins/sdk/Cargo.toml", "plugins/sdk/src", "wit"].map(PathBuf::from));
    let mut list = String::new();
    while let Some(path) = pending.pop() {
        let whole = root.join(&path);
        println!("cargo::rerun-if-changed={}", whole.display());
        if whole.is_dir() {
            for entry in fs::read_dir(whole)? {
                pending.push(path.join(entry?.file_name()));
            }
        } else if path
            .extension()
            .is_some_and(|it| ["rs", "toml", "wit"].iter().any(|own| it == *own))
        {
            writeln!(list, "({path:?}, include_str!({whole:?})),")?;
        }
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("sdk.rs"), format!("&[{list}]"))?)
}
