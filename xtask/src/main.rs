//! `cargo xtask generate` rebuilds the SDK's bindings, the plugins and the compiled Cap'n Proto schema.
//!
//! They are committed so that building the host needs neither a Wasm target nor `capnp`.

mod bindings;
mod sources;
mod tools;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail};
use wit_component::ComponentEncoder;

use tools::{Tools, output};

const TARGET: &str = "wasm32-unknown-unknown";

fn main() -> Result<()> {
    if !env::args().skip(1).eq(["generate"]) {
        bail!("usage: cargo xtask generate");
    }
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().context("xtask has no parent")?;
    env::set_current_dir(root)?;
    let tools = Tools::find(&root.join("target/tools"))?;
    bindings::generate()?;
    build_plugins(root, &tools)?;
    compile_schema(&tools)?;
    Ok(fs::write(sources::LIST, sources::digests(root)?)?)
}

fn build_plugins(root: &Path, tools: &Tools) -> Result<()> {
    let mut cargo = tools.command("cargo");
    cargo.args(["build", "--release", "--locked", "--target", TARGET]).current_dir("plugins");
    cargo.env("CARGO_TARGET_DIR", root.join("plugins/target"));
    // An incremental build gives other bytes.
    cargo.env("CARGO_INCREMENTAL", "0");
    cargo.env("CARGO_ENCODED_RUSTFLAGS", rustflags(root)?.join("\x1f"));
    output(&mut cargo)
        .with_context(|| format!("building the plugins needs the {TARGET} target"))?;

    for entry in fs::read_dir("plugins")? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if name == "sdk" || !Path::new("plugins").join(&name).join("Cargo.toml").exists() {
            continue;
        }
        let folder =
            if name.starts_with("faulty-") { "tests/fixtures/plugins" } else { "plugins/built" };
        let library = name.replace('-', "_");
        let module = fs::read(format!("plugins/target/{TARGET}/release/{library}.wasm"))?;
        let component = match &*name {
            // It becomes a component together with the kernel of a function in Python.
            "traced" => module,
            _ => ComponentEncoder::default().validate(true).module(&module)?.encode()?,
        };
        let path = format!("{folder}/{name}.wasm");
        fs::write(&path, &component)?;
        eprintln!("{path}: {} bytes", component.len());
    }
    Ok(())
}

/// Turns SIMD on, and keeps local paths out of the components so that any machine builds the
/// same bytes.
fn rustflags(root: &Path) -> Result<Vec<String>> {
    let mut flags = vec![
        "-Ctarget-feature=+simd128".to_owned(),
        format!("--remap-path-prefix={}=sateen", root.display()),
    ];
    output(Command::new(env!("CARGO")).args(["fetch", "--locked"]).current_dir("plugins"))?;
    let cargo_home = env::var_os("CARGO_HOME").map(PathBuf::from).context("CARGO_HOME is unset")?;
    for registry in fs::read_dir(cargo_home.join("registry/src"))? {
        flags.push(format!("--remap-path-prefix={}=crates", registry?.path().display()));
    }
    Ok(flags)
}

fn compile_schema(tools: &Tools) -> Result<()> {
    let mut capnp = tools.command("capnp");
    capnp.args(["compile", "-o-", "sateen.capnp"]).current_dir("host/wire/schema");
    let request = output(&mut capnp).context("compiling the schema needs Cap'n Proto's `capnp`")?;
    Ok(fs::write("host/wire/schema/sateen.bin", request)?)
}
