//! The WebAssembly of each operation, on one `f64` and on four `f32`. A truth is 1 or 0.

use serde::Deserialize;
use wasm_encoder::Instruction::{self, *};

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Operation {
    Add,
    Subtract,
    Multiply,
    Divide,
    Minimum,
    Maximum,
    Less,
    LessEqual,
    Equal,
    NotEqual,
    Negative,
    Absolute,
    Sqrt,
    Floor,
    /// Its arguments are the two values, and then the truth.
    Where,
    Power,
    Fmod,
    Exp,
    Expm1,
    Log,
    Log1p,
    Tanh,
    Cos,
}

/// The operations that `plugins/traced` exports, by the index of the function that imports each.
/// The function that applies one to four values has that index plus their number.
pub(super) const LIBRARY: [(Operation, &str); 8] = [
    (Operation::Power, "sateen_power"),
    (Operation::Fmod, "sateen_fmod"),
    (Operation::Exp, "sateen_exp"),
    (Operation::Expm1, "sateen_expm1"),
    (Operation::Log, "sateen_log"),
    (Operation::Log1p, "sateen_log1p"),
    (Operation::Tanh, "sateen_tanh"),
    (Operation::Cos, "sateen_cos"),
];

type Code = Vec<Instruction<'static>>;

pub(super) fn splat(value: f32) -> Instruction<'static> {
    V128Const((u128::from(value.to_bits()) * 0x1_0000_0001_0000_0001_0000_0001) as i128)
}

impl Operation {
    pub(super) fn arity(self) -> usize {
        match self {
            Self::Where => 3,
            Self::Negative | Self::Absolute | Self::Sqrt | Self::Floor => 1,
            Self::Exp | Self::Expm1 | Self::Log | Self::Log1p | Self::Tanh | Self::Cos => 1,
            _ => 2,
        }
    }

    /// What a reduction with this operation starts from, if there can be one.
    pub(super) fn neutral(self) -> Option<f32> {
        match self {
            Self::Add => Some(0.0),
            Self::Minimum => Some(f32::INFINITY),
            Self::Maximum => Some(f32::NEG_INFINITY),
            _ => None,
        }
    }

    /// The code for one `f64` and that for four `f32`. Each takes its arguments from the stack.
    pub(super) fn code(self) -> (Code, Code) {
        let plain = |one, four| (vec![one], vec![four]);
        let truth = |one, four| (vec![one, F64ConvertI32U], vec![four, splat(1.0), V128And]);
        let zeros = || (F64Const(0.0.into()), splat(0.0));
        match self {
            Self::Add => plain(F64Add, F32x4Add),
            Self::Subtract => plain(F64Sub, F32x4Sub),
            Self::Multiply => plain(F64Mul, F32x4Mul),
            Self::Divide => plain(F64Div, F32x4Div),
            Self::Minimum => plain(F64Min, F32x4Min),
            Self::Maximum => plain(F64Max, F32x4Max),
            Self::Negative => plain(F64Neg, F32x4Neg),
            Self::Absolute => plain(F64Abs, F32x4Abs),
            Self::Sqrt => plain(F64Sqrt, F32x4Sqrt),
            Self::Floor => plain(F64Floor, F32x4Floor),
            Self::Less => truth(F64Lt, F32x4Lt),
            Self::LessEqual => truth(F64Le, F32x4Le),
            Self::Equal => truth(F64Eq, F32x4Eq),
            Self::NotEqual => truth(F64Ne, F32x4Ne),
            Self::Where => {
                (vec![zeros().0, F64Ne, Select], vec![zeros().1, F32x4Ne, V128Bitselect])
            }
            _ => {
                let place =
                    LIBRARY.iter().position(|it| it.0 == self).expect("all others are there");
                let (one, four) = (Call(place as u32), Call((place + LIBRARY.len()) as u32));
                match self.arity() {
                    1 => (vec![zeros().0, one], vec![zeros().1, four]),
                    _ => plain(one, four),
                }
            }
        }
    }
}
