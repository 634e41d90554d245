//! Writes a new plugin's project. One in Rust has its own copy of the SDK and the WIT.

use std::fs;
use std::path::{self, Path, PathBuf};

use sateen_machine::at_path;
use sateen_model::{Error, Role};

/// Each file's path in the repository, and its text.
const SDK: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/sdk.rs"));
/// Pins the SDK's dependencies to the versions that were tested. Cargo drops the other entries.
const LOCK: &str = include_str!("../../../../plugins/Cargo.lock");
const MANIFEST: &str = include_str!("../templates/manifest.toml");

/// Creates a project in Rust. Returns the plugin's name, which is the folder's as far as Cargo allows.
pub fn create(role: Role, folder: &Path) -> Result<String, Error> {
    check_empty(folder)?;
    let name = name_in(folder)?;
    let source = match role {
        Role::Optimizer => include_str!("../templates/optimizer.rs"),
        Role::Placement => include_str!("../templates/placement.rs"),
        Role::Handler => include_str!("../templates/handler.rs"),
    };
    let manifest =
        MANIFEST.replace("NAME", &name).replace("IS_HANDLER", &(role == Role::Handler).to_string());
    let own = [
        ("Cargo.toml", &*manifest),
        ("Cargo.lock", LOCK),
        ("src/lib.rs", source),
        (".gitignore", "/target\n/*.wasm\n"),
    ];
    own.into_iter().try_for_each(|(path, text)| write(&folder.join(path), text))?;
    copy_out("", &folder.join("sateen"))?;
    Ok(name)
}

/// Creates a project in Python, and returns its source's path. A policy or a handler gets bindings.
pub fn create_in_python(role: Role, folder: &Path) -> Result<PathBuf, Error> {
    check_empty(folder)?;
    let source = match role {
        Role::Optimizer => include_str!("../templates/optimizer.py"),
        Role::Placement => include_str!("../templates/placement.py"),
        Role::Handler => include_str!("../templates/handler.py"),
    };
    if role != Role::Optimizer {
        crate::python::write_bindings(role, folder).map_err(Error::Failed)?;
    }
    let path = python_source(folder)?;
    write(&path, source)?;
    Ok(path)
}

/// The source that a project in Python has in `folder`.
pub(crate) fn python_source(folder: &Path) -> Result<PathBuf, Error> {
    Ok(folder.join(name_in(folder)?.replace('-', "_") + ".py"))
}

/// Writes the files of the SDK and the WIT whose paths begin with `prefix`.
pub(crate) fn copy_out(prefix: &str, folder: &Path) -> Result<(), Error> {
    let mut files = SDK.iter().filter(|(path, _)| path.starts_with(prefix));
    files.try_for_each(|(path, text)| write(&folder.join(path), text))
}

fn write(path: &Path, text: &str) -> Result<(), Error> {
    let written =
        path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(path, text));
    Ok(written.map_err(at_path(path))?)
}

fn check_empty(folder: &Path) -> Result<(), Error> {
    match !folder.exists() || fs::read_dir(folder).is_ok_and(|mut it| it.next().is_none()) {
        true => Ok(()),
        false => {
            Err(Error::BadInput(format!("{} exists, and is no empty folder", folder.display())))
        }
    }
}

fn name_in(folder: &Path) -> Result<String, Error> {
    Ok(name_of(&path::absolute(folder)?.file_name().unwrap_or_default().to_string_lossy()))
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
