//! Has the user's Python run a plugin's source. `sateen._plugins._building` is the other side.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, io};

use sateen_machine::{at_path, own_binary};
use sateen_model::Role;
use tempfile::TempDir;

use crate::{project, traced};

/// It leaves out the current folder, where a file could hide a module that Sateen needs.
const ENTRY: &str = "import sys; sys.path[:] = filter(None, sys.path); \
    from sateen._plugins._building import main; main(*sys.argv[1:])";

/// Returns the component of a policy, a handler or an optimizer. `function` chooses one of several.
pub(crate) fn compile(file: &Path, function: &str) -> Result<Vec<u8>, String> {
    fs::metadata(file).map_err(|error| at_path(file)(error).to_string())?;
    let scratch = run("compile", [file.as_os_str(), function.as_ref()])?;
    match fs::read(scratch.path().join("graph.json")) {
        Ok(graph) => traced::compile(&graph).map_err(|why| format!("{}: {why}", file.display())),
        Err(_) => fs::read(scratch.path().join("plugin.wasm"))
            .map_err(|_| format!("{}: it has ended Python while it was read", file.display())),
    }
}

pub(crate) fn write_bindings(role: Role, folder: &Path) -> Result<(), String> {
    run("bindings", [folder.as_os_str(), role.name().as_ref()]).map(drop)
}

/// Returns the folder with the task's results.
fn run(task: &str, arguments: [&OsStr; 2]) -> Result<TempDir, String> {
    let (scratch, python) = (tempfile::tempdir().map_err(|it| it.to_string())?, interpreter());
    project::copy_out("wit", scratch.path()).map_err(|it| it.to_string())?;
    let mut command = Command::new(&python);
    command.args(["-B", "-c", ENTRY, task]).arg(scratch.path()).args(arguments);
    let status = command.stdin(Stdio::null()).stdout(io::stderr()).status();
    match (fs::read_to_string(scratch.path().join("error")), status) {
        (Ok(error), _) => Err(error),
        (_, Ok(status)) if status.success() => Ok(scratch),
        (_, failed) => Err(format!(
            "{} has failed ({}). A plugin in Python needs Sateen's wheel there, or in the Python that SATEEN_PYTHON names",
            python.display(),
            failed.map_or_else(|error| error.to_string(), |status| status.to_string())
        )),
    }
}

/// The wheel puts this binary beside its environment's interpreter.
fn interpreter() -> PathBuf {
    let beside = || Some(own_binary().ok()?.with_file_name("python3")).filter(|it| it.exists());
    env::var_os("SATEEN_PYTHON").map(PathBuf::from).or_else(beside).unwrap_or("python3".into())
}
