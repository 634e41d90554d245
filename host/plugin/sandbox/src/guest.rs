//! One running instance of a plugin of any kind, and the limits on it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use wasmtime::component::{LinkerInstance, WasmStr};
use wasmtime::{Engine, ResourceLimiter, Store, StoreContextMut, UpdateDeadline};

use crate::Fault;
use crate::fault::Violation;
use crate::wasi::Wasi;

/// One call's limit. It is CPU time, so that a paused or starved process is not taken for a loop.
const CPU_LIMIT: Duration = Duration::from_secs(2);
/// The limit on all memories and tables of one instance together.
const MEMORY_LIMIT: usize = 256 << 20;
/// The most linear memories. Each reserves gigabytes of address space, however small it is.
const MAX_MEMORIES: usize = 8;
/// The limit on the bytes that one call makes the host allocate.
const TRANSFER_LIMIT: usize = 16 << 20;
const MAX_LINE_CHARS: usize = 1000;
/// A plugin's log lines beyond this many are dropped until the minute is over.
const MAX_LINES_A_MINUTE: u32 = 100;

/// A wasmtime store, with the state `K` that one kind of plugin needs.
pub(crate) struct Guest<K: 'static>(pub(crate) Store<Host<K>>);

pub(crate) struct Host<K> {
    pub(crate) kind: K,
    plugin: Arc<str>,
    memory: Memory,
    /// This thread's CPU time at the running call's first tick. Reading it at the start of each
    /// call would cost a system call, and nearly all calls end before any tick.
    first_tick: Option<Duration>,
    last_words: Option<String>,
    minute: Instant,
    lines: u32,
    pub(crate) wasi: Wasi,
}

impl<K: Send> Guest<K> {
    pub(crate) fn new(engine: &Engine, plugin: Arc<str>, kind: K) -> Self {
        let host = Host {
            kind,
            plugin,
            memory: Memory::default(),
            first_tick: None,
            last_words: None,
            minute: Instant::now(),
            lines: 0,
            wasi: Wasi::default(),
        };
        let mut store = Store::new(engine, host);
        store.limiter(|host| &mut host.memory);
        store.set_hostcall_fuel(TRANSFER_LIMIT);
        store.epoch_deadline_callback(|mut store| {
            let now = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime))?;
            if now - *store.data_mut().first_tick.get_or_insert(now) > CPU_LIMIT {
                return Err(
                    Violation(format!("ran past its time limit of {CPU_LIMIT:?} a call")).into()
                );
            }
            Ok(UpdateDeadline::Continue(1))
        });
        Self(store)
    }

    /// Runs guest code with a fresh time limit.
    pub(crate) fn call<T>(
        &mut self,
        call: impl FnOnce(&mut Store<Host<K>>) -> wasmtime::Result<T>,
    ) -> Result<T, Fault> {
        self.0.set_epoch_deadline(1);
        let host = self.0.data_mut();
        (host.first_tick, host.last_words) = (None, None);
        call(&mut self.0).map_err(|error| {
            let host = self.0.data_mut();
            Fault::new(&host.plugin, &error, host.last_words.take())
        })
    }
}

/// Defines the `log` import that every kind of plugin has.
pub(crate) fn link_log<K>(imports: &mut LinkerInstance<'_, Host<K>>) -> wasmtime::Result<()> {
    imports.func_wrap("log", |mut store: StoreContextMut<'_, Host<K>>, (message,): (WasmStr,)| {
        let line = one_line(&message.to_str(&store)?);
        store.data_mut().log(line);
        Ok(())
    })
}

impl<K> Host<K> {
    pub(crate) fn log(&mut self, line: String) {
        if self.minute.elapsed() > Duration::from_secs(60) {
            (self.minute, self.lines) = (Instant::now(), 0);
        }
        self.lines = self.lines.saturating_add(1);
        if self.lines <= MAX_LINES_A_MINUTE {
            tracing::info!("plugin `{}`: {line}", self.plugin);
        } else if self.lines == MAX_LINES_A_MINUTE + 1 {
            tracing::warn!("plugin `{}` logs too much; dropping its lines for now", self.plugin);
        }
        self.last_words = Some(line);
    }
}

/// Makes a guest's text fit for a log or a terminal.
pub(crate) fn one_line(text: &str) -> String {
    let plain = |letter: char| if letter.is_control() { ' ' } else { letter };
    text.chars().take(MAX_LINE_CHARS).map(plain).collect()
}

#[derive(Default)]
struct Memory {
    used: usize,
}

impl Memory {
    fn grow(&mut self, bytes: usize) -> wasmtime::Result<bool> {
        self.used = self.used.saturating_add(bytes);
        if self.used > MEMORY_LIMIT {
            // An error, rather than a failed allocation, so that the report names the real cause.
            let limit = MEMORY_LIMIT >> 20;
            return Err(
                Violation(format!("asked for more than its memory limit of {limit} MiB")).into()
            );
        }
        Ok(true)
    }
}

impl ResourceLimiter for Memory {
    fn memory_growing(
        &mut self,
        current: usize,
        desired: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.grow(desired.saturating_sub(current))
    }

    fn table_growing(
        &mut self,
        current: usize,
        desired: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.grow(desired.saturating_sub(current).saturating_mul(size_of::<usize>()))
    }

    fn memories(&self) -> usize {
        MAX_MEMORIES
    }
}
