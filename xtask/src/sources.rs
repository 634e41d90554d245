//! The digests of the generated files and their sources. The host's tests include this module, to
//! notice a source that changed without `cargo xtask generate`.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{fs, io};

use sha2::{Digest, Sha256};

pub(crate) const LIST: &str = "xtask/generated.sha256";

const ROOTS: [&str; 4] = ["host/wire/schema", "plugins", "tests/fixtures/plugins", "wit"];
const ENDINGS: [&str; 7] = ["bin", "capnp", "lock", "rs", "toml", "wasm", "wit"];

/// A line for each file, as `sha256sum` prints it.
pub(crate) fn digests(root: &Path) -> io::Result<String> {
    let mut pending = Vec::from(ROOTS.map(PathBuf::from));
    let mut files = Vec::new();
    while let Some(path) = pending.pop() {
        if root.join(&path).is_dir() && !path.ends_with("target") {
            for entry in fs::read_dir(root.join(&path))? {
                pending.push(path.join(entry?.file_name()));
            }
        } else if path.extension().is_some_and(|ending| ENDINGS.iter().any(|e| ending == *e)) {
            files.push(path);
        }
    }
    files.sort();
    let mut list = String::new();
    for file in files {
        let digest = hex::encode(Sha256::digest(fs::read(root.join(&file))?));
        writeln!(list, "{digest}  {}", file.display()).map_err(io::Error::other)?;
    }
    Ok(list)
}
