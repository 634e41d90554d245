//! Compiles a component in a child process, because a compilation cannot be interrupted, and a
//! small file can ask for any amount of time and memory.

use std::io::{self, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use wasmtime::Engine;
use wasmtime::component::Component;

use crate::engine::new_engine;

/// The subcommand under which the binary must call [`compile_as_child`].
pub const COMPILE_COMMAND: &str = "compile-plugin";

const CPU_SECONDS: u64 = 120;
const MEMORY_BYTES: u64 = 4 << 30;

const MAGIC: &[u8] = b"\0asm";
const CORE_MODULE: &[u8] = b"\0asm\x01\0\0\0";

pub(crate) fn compile(engine: &Engine, sateen: &Path, bytes: &[u8]) -> Result<Component, String> {
    if !bytes.starts_with(MAGIC) {
        return Err("it is not a WebAssembly file".into());
    }
    if bytes.starts_with(CORE_MODULE) {
        return Err(
            "it is a core module, not a component; `wasm-tools component new` wraps one".into()
        );
    }
    let run = || {
        let mut child = Command::new(sateen)
            .arg(COMPILE_COMMAND)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        // The child reads all before it writes. If it dies first, its status tells more than this
        // write's error would.
        let _ = child.stdin.take().map(|mut input| input.write_all(bytes));
        child.wait_with_output()
    };
    let output = run().map_err(|error| format!("cannot run {}: {error}", sateen.display()))?;
    if let Some(signal) = output.status.signal() {
        return Err(format!(
            "its compilation ended with signal {signal}; the limits are {CPU_SECONDS} s and {} GiB",
            MEMORY_BYTES >> 30
        ));
    }
    if !output.status.success() {
        let message = String::from_utf8_lossy(&output.stderr);
        return Err(message.trim().trim_start_matches("error: ").to_owned());
    }
    // SAFETY: the bytes are the whole output of `Engine::precompile_component`, read from a pipe
    // that only our own child held, and that child succeeded. wasmtime itself refuses output from
    // another version or configuration. The safe way is to compile again in this process, which
    // doubles the time of every load (docs/performance.md).
    #[allow(unsafe_code)]
    unsafe { Component::deserialize(engine, &output.stdout) }.map_err(|error| format!("{error:#}"))
}

/// The child's side: a component on standard input, and machine code on standard output.
pub fn compile_as_child() -> io::Result<()> {
    for (resource, limit) in
        [(Resource::Cpu, CPU_SECONDS), (Resource::Data, MEMORY_BYTES), (Resource::Core, 0)]
    {
        let limit = Some(getrlimit(resource).maximum.map_or(limit, |most| most.min(limit)));
        setrlimit(resource, Rlimit { current: limit, maximum: limit })?;
    }
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes)?;
    let code = new_engine()
        .and_then(|engine| engine.precompile_component(&bytes))
        .map_err(|error| io::Error::other(format!("{error:#}")))?;
    let mut output = io::stdout().lock();
    output.write_all(&code)?;
    output.flush()
}
