//! Turns damage into errors, also where the parquet crate panics on it.

use std::cell::Cell;
use std::fmt::Display;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

thread_local! {
    static IS_CONTAINED: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn damaged(why: impl Display) -> io::Error {
    io::Error::other(format!("the Parquet file is damaged: {why}"))
}

/// Turns a panic into an error, and keeps it from being printed as a fault of this program.
pub(super) fn contained<T>(read: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    static QUIET: Once = Once::new();
    QUIET.call_once(|| {
        let print = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !IS_CONTAINED.get() {
                print(panic);
            }
        }));
    });
    IS_CONTAINED.set(true);
    let result = panic::catch_unwind(AssertUnwindSafe(read));
    IS_CONTAINED.set(false);
    result.unwrap_or_else(|panic| {
        let why = panic.downcast_ref::<String>().map(String::as_str);
        Err(damaged(
            why.or(panic.downcast_ref::<&str>().copied()).unwrap_or("it cannot be decoded"),
        ))
    })
}
