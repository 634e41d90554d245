//! Builds a Rust project into a component.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use sateen_machine::at_path;
use sateen_model::Error;
use serde_json::Value;
use wit_component::ComponentEncoder;

const TARGET: &str = "wasm32-unknown-unknown";
const SIMD: &str = "-Ctarget-feature=+simd128";

/// Returns the component's path, in `folder`. Cargo's own output goes to standard error.
pub(crate) fn build(folder: &Path) -> Result<PathBuf, Error> {
    let manifest = folder.join("Cargo.toml").canonicalize().map_err(|_| {
        Error::BadInput(format!(
            "{} is no .py file, and has no Cargo.toml; `sateen plugin new` starts a project",
            folder.display()
        ))
    })?;
    let folder = manifest.parent().unwrap_or(folder);
    check_target(folder)?;

    let mut cargo = Command::new("cargo");
    cargo.args(["build", "--release", "--lib", "--target", TARGET]).current_dir(folder);
    match env::var("RUSTFLAGS") {
        // Cargo lets `RUSTFLAGS` replace the flags of its configuration, so add SIMD here.
        Ok(flags) => cargo.env("RUSTFLAGS", format!("{flags} {SIMD}")),
        Err(_) => cargo.args(["--config", &format!("target.{TARGET}.rustflags = ['{SIMD}']")]),
    };
    let built =
        cargo.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit()).output();
    let built = built.map_err(at_path(Path::new("cargo")))?;
    if !built.status.success() {
        return Err(Error::Failed("the plugin does not compile".into()));
    }

    let messages = built.stdout.split(|&byte| byte == b'\n');
    let mut own =
        messages.filter_map(|line| serde_json::from_slice::<Value>(line).ok()).filter(|message| {
            message["manifest_path"].as_str().is_some_and(|it| Path::new(it) == manifest)
        });
    let module = own.find_map(|message| {
        let mut files = message["filenames"].as_array()?.iter().filter_map(Value::as_str);
        files.find(|file| file.ends_with(".wasm")).map(PathBuf::from)
    });
    let module = module.ok_or_else(|| {
        Error::BadInput(format!(
            r#"{} needs a [lib] with crate-type = ["cdylib"]"#,
            manifest.display()
        ))
    })?;
    let bytes = fs::read(&module).map_err(at_path(&module))?;
    let component =
        ComponentEncoder::default().validate(true).module(&bytes).and_then(|mut it| it.encode());
    let component =
        component.map_err(|error| Error::Failed(format!("it makes no component: {error:#}")))?;
    let name = module.file_name().unwrap_or_default().to_string_lossy();
    let path = folder.join(package_name(&manifest).map_or(name.into(), |name| name + ".wasm"));
    fs::write(&path, component).map_err(at_path(&path))?;
    Ok(path)
}

/// The package's name. Cargo's name for the module has underscores in place of its hyphens.
fn package_name(manifest: &Path) -> Option<String> {
    let manifest: Value = toml::from_str(&fs::read_to_string(manifest).ok()?).ok()?;
    Some(manifest["package"]["name"].as_str()?.to_owned())
}

fn check_target(folder: &Path) -> Result<(), Error> {
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
    let found =
        rustc.args(["--print", "target-libdir", "--target", TARGET]).current_dir(folder).output();
    let lack = match found {
        Ok(found) if Path::new(String::from_utf8_lossy(&found.stdout).trim()).is_dir() => {
            return Ok(());
        }
        Ok(_) => format!("this Rust lacks the target {TARGET}. With rustup, add it:"),
        Err(_) => {
            "there is no `rustc` on the PATH. Install rustup, and then add the target:".into()
        }
    };
    Err(Error::Failed(format!(
        "{lack}\n    rustup target add {TARGET}\n\
         Or get a Rust that has it from conda-forge:\n    \
         micromamba create -y -p ~/wasm-rust -c conda-forge rust=1.96.0 rust-std-{TARGET}=1.96.0\n    \
         export PATH=~/wasm-rust/bin:$PATH"
    )))
}
