//! Compiles a component in a child process, because a compilation cannot be interrupted, and a
//! small file can ask for any amount of time and memory.

use std::io::{self, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Resource, Rlimit, getrlimit, nice, setrlimit};
use wasmtime::Engine;
use wasmtime::component::Component;

use crate::Plugin;
use crate::cache::Cache;
use crate::engine::new_engine;

/// The subcommand under which the binary must call [`compile_as_child`].
pub const COMPILE_COMMAND: &str = "compile-plugin";

/// The compiler's priority: below a job's own work, but not starved by it.
const NICENESS: i32 = 10;

const MAGIC: &[u8] = b"\0asm";
const CORE_MODULE: &[u8] = b"\0asm\x01\0\0\0";

/// The limits in CPU seconds and MiB. They grow with the file, at several times a normal need.
fn limits(component: &[u8]) -> (u64, u64) {
    let size = (component.len() as u64) >> 20;
    ((10 + 10 * size).min(600), (1024 + 64 * size).min(4096))
}

pub(crate) fn compile(
    engine: &Engine,
    sateen: &Path,
    cache: Option<&Cache>,
    plugin: &Plugin,
) -> Result<Component, String> {
    let cache = cache.map(|cache| (cache, cache.name_of(plugin)));
    let code = match cache.as_ref().and_then(|(cache, name)| cache.get(name)) {
        Some(code) => code,
        None => {
            let code = in_child(sateen, plugin.bytes())?;
            if let Some(Err(error)) = cache.map(|(cache, name)| cache.put(&name, &code)) {
                tracing::warn!("cannot keep the compiled plugin: {error}");
            }
            code
        }
    };
    // SAFETY: the bytes are the whole output of `Engine::precompile_component`. They come from a
    // pipe that only our own child held, or with their checksum from a file that only this user
    // can have written. wasmtime itself refuses output from another version or configuration. The
    // safe way is to compile in this process at every load, which takes 160 ms for Adam.
    #[allow(unsafe_code)]
    unsafe { Component::deserialize(engine, &code) }.map_err(|error| format!("{error:#}"))
}

fn in_child(sateen: &Path, bytes: &[u8]) -> Result<Vec<u8>, String> {
    if !bytes.starts_with(MAGIC) {
        return Err("it is not a WebAssembly file".into());
    }
    if bytes.starts_with(CORE_MODULE) {
        return Err("it is a core module, not a component; `sateen plugin build` makes one".into());
    }
    let run = || {
        let mut child = Command::new(sateen)
            .arg(COMPILE_COMMAND)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        // The child reads all its input before it writes. If it dies first, its exit status tells
        // more than this write's error would.
        let _ = child.stdin.take().map(|mut input| input.write_all(bytes));
        child.wait_with_output()
    };
    let output = run().map_err(|error| format!("cannot run {}: {error}", sateen.display()))?;
    if let Some(signal) = output.status.signal() {
        let (seconds, memory) = limits(bytes);
        return Err(format!(
            "its compilation went past the limit of {seconds} s or {memory} MiB (signal {signal})"
        ));
    }
    if !output.status.success() {
        let message = String::from_utf8_lossy(&output.stderr);
        return Err(message.trim().trim_start_matches("error: ").to_owned());
    }
    Ok(output.stdout)
}

/// The child's side: a component on standard input, and machine code on standard output.
pub fn compile_as_child() -> io::Result<()> {
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes)?;
    nice(NICENESS)?;
    let (seconds, memory) = limits(&bytes);
    for (resource, limit) in
        [(Resource::Cpu, seconds), (Resource::Data, memory << 20), (Resource::Core, 0)]
    {
        let limit = Some(getrlimit(resource).maximum.map_or(limit, |most| most.min(limit)));
        setrlimit(resource, Rlimit { current: limit, maximum: limit })?;
    }
    let code = new_engine()
        .and_then(|engine| engine.precompile_component(&bytes))
        .map_err(|error| io::Error::other(format!("{error:#}")))?;
    let mut output = io::stdout().lock();
    output.write_all(&code)?;
    output.flush()
}
