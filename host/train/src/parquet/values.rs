//! Writes a Parquet value as a CSV file would have it.

use std::io::{self, Write};

use parquet::basic::{LogicalType, TimeUnit};
use parquet::record::Field;

const NANOS_A_SECOND: i128 = 1_000_000_000;
const NANOS_A_DAY: i128 = 24 * 3600 * NANOS_A_SECOND;

pub(super) fn write(
    value: &Field,
    kind: Option<&LogicalType>,
    line: &mut Vec<u8>,
) -> io::Result<()> {
    let nanos = |count: i64, each: i128| i128::from(count) * each;
    match (value, kind) {
        (Field::Null, _) => Ok(()),
        (Field::Bytes(bytes), Some(LogicalType::Uuid)) => {
            bytes.data().iter().enumerate().try_for_each(|(at, byte)| {
                write!(line, "{}{byte:02x}", if matches!(at, 4 | 6 | 8 | 10) { "-" } else { "" })
            })
        }
        (Field::Bytes(bytes), _) => {
            write_text(bytes.data(), line);
            Ok(())
        }
        // The shortest digits that give the same number, so 0.1 is 0.1 in either width.
        (Field::Float(number), _) => write!(line, "{number}"),
        (Field::Double(number), _) => write!(line, "{number}"),
        (Field::Decimal(number), _) if number.scale() == 0 => {
            write!(line, "{}", value.to_string().trim_end_matches('.'))
        }
        (&Field::TimestampMillis(count), _) => write_moment(nanos(count, 1_000_000), line),
        (&Field::TimestampMicros(count), _) => write_moment(nanos(count, 1000), line),
        (&Field::Long(count), Some(LogicalType::Timestamp(it))) if it.unit == TimeUnit::NANOS => {
            write_moment(nanos(count, 1), line)
        }
        (&Field::TimeMillis(count), _) => write_time(nanos(count.into(), 1_000_000), line),
        (&Field::TimeMicros(count), _) => write_time(nanos(count, 1000), line),
        (&Field::Long(count), Some(LogicalType::Time(_))) => write_time(nanos(count, 1), line),
        (&Field::Date(days), _) => write_date(days.into(), line),
        _ => write!(line, "{value}"),
    }
}

pub(super) fn write_text(text: &[u8], line: &mut Vec<u8>) {
    if !text.iter().any(|byte| b",\"".contains(byte)) {
        return line.extend_from_slice(text);
    }
    line.push(b'"');
    for &byte in text {
        line.extend(std::iter::repeat_n(byte, 1 + usize::from(byte == b'"')));
    }
    line.push(b'"');
}

fn write_date(days: i128, line: &mut Vec<u8>) -> io::Result<()> {
    /// The calendar ends somewhat later. Databases use the largest value for "never".
    const MAX_DAYS: i128 = 90_000_000;

    write!(line, "{}", Field::Date(days.clamp(-MAX_DAYS, MAX_DAYS) as i32))
}

fn write_moment(nanos: i128, line: &mut Vec<u8>) -> io::Result<()> {
    write_date(nanos.div_euclid(NANOS_A_DAY), line)?;
    line.push(b' ');
    write_time(nanos.rem_euclid(NANOS_A_DAY), line)
}

/// The same in every unit, with as many decimals as it needs.
fn write_time(nanos: i128, line: &mut Vec<u8>) -> io::Result<()> {
    let (seconds, fraction) = (nanos / NANOS_A_SECOND, format!(".{:09}", nanos % NANOS_A_SECOND));
    let fraction = fraction.trim_end_matches('0').trim_end_matches('.');
    write!(line, "{:02}:{:02}:{:02}{fraction}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}
