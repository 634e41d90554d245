//! Writes a new plugin's project, with its own copy of the SDK and the WIT.

use std::fs;
use std::path::{self, Path};

use sateen_machine::at_path;
use sateen_model::{Error, Role};

/// Each file's path in the repository, and its text.
const SDK: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/sdk.rs"));
/// Pins the SDK's dependencies to the versions that were tested. Cargo drops the other entries.
const LOCK: &str = include_str!("../../../../plugins/Cargo.lock");
const MANIFEST: &str = include_str!("../templates/manifest.toml");

/// Creates a project. Returns the plugin's name, which is the folder's as far as Cargo allows.
pub fn create(role: Role, folder: &Path) -> Result<String, Error> {
    if folder.exists() && !fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_none()) {
        return Err(Error::BadInput(format!(
            "{} exists, and is no empty folder",
            folder.display()
        )));
    }
    let name = name_of(&path::absolute(folder)?.file_name().unwrap_or_default().to_string_lossy());
    let source = match role {
        Role::Optimizer => include_str!("../templates/optimizer.rs"),
        Role::Placement => include_str!("../templates/placement.rs"),
        Role::Handler => include_str!("../templates/handler.rs"),
    };
    let manifest = MANIFEST.replace("NAME", &name);
    let own = [
        ("Cargo.toml", &*manifest),
        ("Cargo.lock", LOCK),
        ("src/lib.rs", source),
        (".gitignore", "/target\n/*.wasm\n"),
    ];
    let sdk = SDK.iter().map(|&(path, text)| (folder.join("sateen").join(path), text));
    for (path, text) in own.map(|(path, text)| (folder.join(path), text)).into_iter().chain(sdk) {
        let written = fs::create_dir_all(path.parent().unwrap_or(folder))
            .and_then(|()| fs::write(&path, text));
        written.map_err(at_path(&path))?;
    }
    Ok(name)
}

fn name_of(folder: &str) -> String {
    let words = folder.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    let name = Vec::from_iter(words.filter(|word| !word.is_empty())).join("-").to_lowercase();
    // A package with one of these names would shadow a crate that the project needs.
    let is_taken = ["sateen-sdk", "sateen_sdk", "std", "core", "alloc", "test"].contains(&&*name);
    match name.starts_with(|letter: char| letter.is_ascii_alphabetic()) && !is_taken {
        true => name,
        false => format!("plugin-{name}").trim_end_matches('-').into(),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn any_folder_gives_a_name_that_cargo_takes() {
        let names = ["My Opt.v2", "2x", "é", "test"].map(super::name_of);
        assert_eq!(names, ["my-opt-v2", "plugin-2x", "plugin", "plugin-test"]);
    }
}
