//! Formats an Arrow array's values as text, so that a feature is the same in every file format.

use std::io::{self, Write};

use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, Decimal256Type, Float16Type, Float32Type, Float64Type};
use arrow_array::{Array, ArrayRef, ListArray, downcast_integer_array, downcast_temporal_array};
use arrow_schema::DataType;

use crate::row::Row;

type Spell = Box<dyn Fn(usize, &mut Vec<u8>) -> io::Result<()>>;

/// One column of a batch.
pub(super) struct Values {
    array: ArrayRef,
    content: Content,
}

enum Content {
    Nulls,
    Single(Spell),
    Lists(ListArray, Box<Values>),
}

impl Values {
    /// `None` for maps, structs and intervals.
    pub(super) fn of(array: &ArrayRef, is_uuid: bool) -> Option<Self> {
        let content = match array.as_list_opt::<i32>() {
            Some(lists) => Content::Lists(lists.clone(), Self::of(lists.values(), is_uuid)?.into()),
            None if array.data_type().is_null() => Content::Nulls,
            None => Content::Single(spell(array.as_ref(), is_uuid)?),
        };
        Some(Self { array: array.clone(), content })
    }

    pub(super) fn has_any(&self, at: usize) -> bool {
        !matches!(self.content, Content::Nulls) && self.array.is_valid(at)
    }

    pub(super) fn add(&self, at: usize, row: &mut Row) {
        match &self.content {
            Content::Single(spell) if self.array.is_valid(at) => {
                let start = row.bytes.len();
                // Writing to memory cannot fail.
                let _ = spell(at, &mut row.bytes);
                row.add_value(start..row.bytes.len());
            }
            Content::Lists(lists, items) if self.array.is_valid(at) => {
                let offsets = lists.value_offsets();
                (offsets[at]..offsets[at + 1]).for_each(|item| items.add(item as usize, row));
            }
            _ => {}
        }
    }
}

fn with<A: Clone + 'static>(
    array: &A,
    spell: impl Fn(&A, usize, &mut Vec<u8>) -> io::Result<()> + 'static,
) -> Option<Spell> {
    let array = array.clone();
    Some(Box::new(move |at, text| spell(&array, at, text)))
}

fn spell(array: &dyn Array, is_uuid: bool) -> Option<Spell> {
    macro_rules! shown {
        ($array:expr, $value:ident) => {
            with($array, |array, at, text| write!(text, "{}", array.$value(at)))
        };
    }
    match array.data_type() {
        DataType::Boolean => shown!(array.as_boolean(), value),
        // Floats get the shortest digits that give the same number, so 0.1 is 0.1 in either width.
        DataType::Float16 => shown!(array.as_primitive::<Float16Type>(), value),
        DataType::Float32 => shown!(array.as_primitive::<Float32Type>(), value),
        DataType::Float64 => shown!(array.as_primitive::<Float64Type>(), value),
        DataType::Decimal128(..) => shown!(array.as_primitive::<Decimal128Type>(), value_as_string),
        DataType::Decimal256(..) => shown!(array.as_primitive::<Decimal256Type>(), value_as_string),
        DataType::Utf8 => {
            with(array.as_string::<i32>(), |it, at, text| text.write_all(it.value(at).as_bytes()))
        }
        DataType::Binary => {
            with(array.as_binary::<i32>(), |it, at, text| text.write_all(it.value(at)))
        }
        DataType::FixedSizeBinary(_) => with(array.as_fixed_size_binary(), move |it, at, text| {
            if !is_uuid {
                return text.write_all(it.value(at));
            }
            it.value(at).iter().enumerate().try_for_each(|(at, byte)| {
                write!(text, "{}{byte:02x}", if matches!(at, 4 | 6 | 8 | 10) { "-" } else { "" })
            })
        }),
        kind if kind.is_integer() => {
            downcast_integer_array!(array => shown!(array, value), _ => None)
        }
        _ => downcast_temporal_array!(
            array => with(array, |it, at, text| {
                let moment = match it.data_type() {
                    DataType::Timestamp(..) => it.value_as_datetime(at).map(|it| it.to_string()),
                    DataType::Date32 => it.value_as_date(at).map(|it| it.to_string()),
                    _ => it.value_as_time(at).map(|it| it.to_string()),
                };
                // Databases use a value beyond the calendar for "never".
                let moment = moment.unwrap_or_else(|| "never".into());
                let zeros = if moment.contains('.') { &['0'][..] } else { &[] };
                text.write_all(moment.trim_end_matches(zeros).as_bytes())
            }),
            _ => None
        ),
    }
}
