//! How a table lies in memory, in a server and in a follower: an index from ids to rows, and
//! columns of values.

mod chunk;
mod column;
mod index;

pub use column::Column;
pub use index::{ABSENT, Index, LOOKUP_IDS, MAX_ROWS, Row};
