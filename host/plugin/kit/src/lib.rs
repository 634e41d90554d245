//! What a plugin's author needs: a new project, its component, and checks that need no job.

mod checks;
mod project;
mod python;
mod rust;
mod traced;

use std::fs;
use std::path::{Path, PathBuf};

use sateen_machine::at_path;
use sateen_model::{Error, Role};
use sateen_sandbox::Plugin;

pub use checks::{Check, check};
pub use project::{create, create_in_python};
pub use traced::compile as compile_graph;

/// As [`Plugin::find`], and it also compiles a file of Python. That runs the file, so only a
/// user's own command may call this.
pub fn find(name: &str, folder: &Path, roles: &[Role]) -> Result<Plugin, String> {
    match Plugin::python_file(name) {
        Some((file, function)) => {
            python::compile(&folder.join(file), function).map(|bytes| Plugin::new(name, bytes))
        }
        None => Plugin::find(name, folder, roles).map_err(|why| {
            let source = project::python_source(&folder.join(name)).ok().filter(|it| it.is_file());
            source.map_or(why, |it| format!("{name} is a folder; name its file, {}", it.display()))
        }),
    }
}

/// Compiles a project or a file of Python, and returns the path of the component beside it.
pub fn build(source: &Path) -> Result<PathBuf, Error> {
    let own = project::python_source(source)?;
    let is_python = own.is_file() && !source.join("Cargo.toml").exists();
    let name = if is_python { &own } else { source }.to_string_lossy();
    let Some((file, function)) = Plugin::python_file(&name) else { return rust::build(source) };
    let file = Path::new(file);
    let component = python::compile(file, function).map_err(Error::BadInput)?;
    let path = if function.is_empty() { file.into() } else { file.with_file_name(function) };
    let path = path.with_extension("wasm");
    fs::write(&path, component).map_err(at_path(&path))?;
    Ok(path)
}
