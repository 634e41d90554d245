//! WASI with nothing granted, for the runtimes of other languages, which call it as they start.
//!
//! There are no arguments, variables, folders or sockets. The clocks stand at zero, random numbers
//! are the same in each instance, and what is printed goes to the log. Any other call traps.
//! wasmtime's own WASI would let a guest sleep, which no limit on CPU time ends.

use sateen_model::mix;
use wasmtime::component::types::{ComponentFunc, ComponentItem};
use wasmtime::component::{Component, Linker, Resource, ResourceType, Type, Val};
use wasmtime::{Result, StoreContextMut};

use crate::fault::Violation;
use crate::guest::{Host, one_line};

/// The most open handles, since each takes some of the host's memory.
const MAX_HANDLES: u32 = 4096;
/// The limit on the random bytes, and on the output, of one call.
const MAX_BYTES: u64 = 4096;

#[derive(Default)]
pub(crate) struct Wasi {
    handles: u32,
    draws: u64,
    /// Output that is not yet ended by a newline.
    line: Vec<u8>,
}

/// The placeholder resource behind every handle.
struct Nothing;

pub(crate) fn link<K>(linker: &mut Linker<Host<K>>, component: &Component) -> Result<()> {
    let (kind, engine) = (component.component_type(), component.engine());
    for (import, item) in kind.imports(engine).filter(|(name, _)| name.starts_with("wasi:")) {
        let ComponentItem::ComponentInstance(interface) = item.ty else { continue };
        let mut instance = linker.instance(import)?;
        for (name, item) in interface.exports(engine) {
            let call = format!("{}#{name}", import.split('@').next().unwrap_or(import));
            match item.ty {
                ComponentItem::ComponentFunc(_) => {
                    instance.func_new(name, move |mut store, function, arguments, results| {
                        answer(&mut store, &call, &function, arguments, results)
                    })?;
                }
                ComponentItem::Resource(_) => {
                    instance.resource(name, ResourceType::host::<Nothing>(), |mut store, _| {
                        let wasi = &mut store.data_mut().wasi;
                        wasi.handles = wasi.handles.saturating_sub(1);
                        Ok(())
                    })?;
                }
                _ => {}
            }
        }
    }
    Ok(())
}

fn answer<K>(
    store: &mut StoreContextMut<'_, Host<K>>,
    call: &str,
    function: &ComponentFunc,
    arguments: &[Val],
    results: &mut [Val],
) -> Result<()> {
    let denied = || Violation(format!("called `{}`, which no plugin is granted", one_line(call)));
    let (interface, name) = call["wasi:".len()..].split_once('#').unwrap_or_default();
    for argument in arguments {
        match argument {
            Val::Resource(borrowed) => borrowed.resource_drop(&mut *store)?,
            Val::List(bytes) if interface == "io/streams" => print(store.data_mut(), bytes),
            _ => {}
        }
    }
    let failure = |error: Val| Some(Val::Result(Err(Some(Box::new(error)))));
    let wasi = &mut store.data_mut().wasi;
    let mut draw = || {
        wasi.draws += 1;
        mix(wasi.draws)
    };
    let special = match (interface, name.rsplit('.').next().unwrap_or(name), arguments) {
        ("random/random" | "random/insecure", _, &[Val::U64(len @ ..=MAX_BYTES)]) => {
            Some(Val::List((0..len).map(|_| Val::U8(draw() as u8)).collect()))
        }
        ("random/random" | "random/insecure", _, []) => Some(Val::U64(draw())),
        ("io/streams", "check-write", _) => Some(Val::Result(Ok(Some(Val::U64(MAX_BYTES).into())))),
        ("io/streams", "read" | "blocking-read", _) => failure(Val::Variant("closed".into(), None)),
        ("cli/exit", ..) => return Err(denied().into()),
        (_, "instance-network" | "insecure-seed" | "get-directories" | "now" | "resolution", _)
        | ("io/streams", ..)
        | ("io/poll", "block" | "ready", _) => None,
        _ if interface.starts_with("cli/") => None,
        (_, "create-tcp-socket" | "create-udp-socket" | "resolve-addresses", _) => {
            failure(Val::Enum("access-denied".into()))
        }
        _ => return Err(denied().into()),
    };
    // If the guest has given a function another type than WASI's, wasmtime refuses the value.
    for (result, kind) in results.iter_mut().zip(function.results()) {
        *result = match special.clone() {
            Some(special) => special,
            None => empty(store, kind, 2)?.ok_or_else(denied)?,
        };
    }
    Ok(())
}

/// The empty value of the type `kind`, if it has one within `depth` levels.
fn empty<K>(
    store: &mut StoreContextMut<'_, Host<K>>,
    kind: Type,
    depth: u8,
) -> Result<Option<Val>> {
    let Some(depth) = depth.checked_sub(1) else { return Ok(None) };
    let mut inner = |kind| empty(store, kind, depth);
    Ok(match kind {
        Type::Bool => Some(Val::Bool(true)),
        Type::U32 => Some(Val::U32(0)),
        Type::U64 => Some(Val::U64(0)),
        Type::List(_) => Some(Val::List(Vec::new())),
        Type::Option(_) => Some(Val::Option(None)),
        Type::Result(result) if result.ok().is_none() => Some(Val::Result(Ok(None))),
        Type::Tuple(tuple) => {
            tuple.types().map(inner).collect::<Result<Option<_>>>()?.map(Val::Tuple)
        }
        Type::Record(record) => {
            let fields = record.fields().map(|it| Ok(inner(it.ty)?.map(|to| (it.name.into(), to))));
            fields.collect::<Result<Option<_>>>()?.map(Val::Record)
        }
        Type::Own(_) if store.data().wasi.handles < MAX_HANDLES => {
            store.data_mut().wasi.handles += 1;
            Some(Val::Resource(Resource::<Nothing>::new_own(0).try_into_resource_any(store)?))
        }
        _ => None,
    })
}

fn print<K>(host: &mut Host<K>, bytes: &[Val]) {
    for byte in bytes {
        match *byte {
            Val::U8(b'\n') => {
                let line = std::mem::take(&mut host.wasi.line);
                host.log(one_line(&String::from_utf8_lossy(&line)));
            }
            Val::U8(byte) if (host.wasi.line.len() as u64) < MAX_BYTES => host.wasi.line.push(byte),
            _ => {}
        }
    }
}
