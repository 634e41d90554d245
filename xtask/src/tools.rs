//! The compilers that make the generated files.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// The committed files come from exactly these conda-forge packages.
const PINNED: [&str; 3] =
    ["rust=1.96.0", "rust-std-wasm32-unknown-unknown=1.96.0", "capnproto=1.5.0"];

/// The folder of the pinned tools, or none to use those on the `PATH`.
pub struct Tools(Option<PathBuf>);

impl Tools {
    /// Installs the pinned tools under `folder`, if micromamba is there to do it.
    pub fn find(folder: &Path) -> Result<Self> {
        let stamp = folder.join("pinned");
        if std::fs::read_to_string(&stamp).ok() != Some(PINNED.join("\n")) {
            let mut install = Command::new("micromamba");
            install
                .args(["create", "-y", "-q", "-c", "conda-forge", "-p"])
                .arg(folder)
                .args(PINNED);
            match install.status() {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    eprintln!("No micromamba: using cargo and capnp from the PATH.");
                    return Ok(Self(None));
                }
                status => ensure!(status?.success(), "micromamba could not install {PINNED:?}"),
            }
            std::fs::write(stamp, PINNED.join("\n"))?;
        }
        Ok(Self(Some(folder.join("bin"))))
    }

    pub fn command(&self, program: &str) -> Command {
        let Some(bin) = &self.0 else { return Command::new(program) };
        let mut command = Command::new(bin.join(program));
        command.env("RUSTC", bin.join("rustc"));
        command
    }
}

/// Runs `command` to its end, and returns its standard output.
pub fn output(command: &mut Command) -> Result<Vec<u8>> {
    let program = command.get_program().to_owned();
    let output = command
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("running {program:?}"))?;
    ensure!(output.status.success(), "{program:?} ended with {}", output.status);
    Ok(output.stdout)
}
