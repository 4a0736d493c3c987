//! Takes typed values out of a JSON object, with errors that name the field. `null` is the same as absent.

use serde_json::{Map, Value};

use crate::error::{ApiError, ApiResult, excerpt};

pub struct Fields {
    /// This object's path with its final dot, or nothing at the top.
    prefix: String,
    values: Map<String, Value>,
}

pub trait FromJson: Sized {
    /// Completes "must be ...".
    const EXPECTED: &'static str;

    /// Gives back the part that does not fit.
    fn from_json(value: Value) -> Result<Self, Value>;
}

impl Fields {
    pub fn new(values: Map<String, Value>) -> Self {
        Self { prefix: String::new(), values }
    }

    /// An object that lies at `path`.
    pub fn within(path: &str, values: Map<String, Value>) -> Self {
        Self { prefix: format!("{path}."), values }
    }

    /// The field's name as errors give it.
    pub fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn peek(&self, name: &str) -> Option<&Value> {
        self.values.get(name).filter(|value| !value.is_null())
    }

    pub fn forget_if(&mut self, name: &str, is_unwanted: fn(&Value) -> bool) {
        if let Some(value) = self.values.get_mut(name).filter(|value| is_unwanted(value)) {
            *value = Value::Null;
        }
    }

    pub fn optional<T: FromJson>(&mut self, name: &str) -> ApiResult<Option<T>> {
        let value = self.values.get_mut(name).map(Value::take).filter(|value| !value.is_null());
        value.map(T::from_json).transpose().map_err(|misfit| {
            let complaint = format!("must be {}, but has {}", T::EXPECTED, describe(&misfit));
            ApiError::field(self.path(name), complaint)
        })
    }

    pub fn required<T: FromJson>(&mut self, name: &str) -> ApiResult<T> {
        let value = self.optional(name)?;
        value.ok_or_else(|| ApiError::field(self.path(name), format!("is required, and must be {}", T::EXPECTED)))
    }

    pub fn or_default<T: FromJson + Default>(&mut self, name: &str) -> ApiResult<T> {
        self.optional(name).map(Option::unwrap_or_default)
    }

    pub fn nested(&mut self, name: &str) -> ApiResult<Self> {
        Ok(Self { prefix: format!("{}{name}.", self.prefix), values: self.or_default(name)? })
    }
}

fn describe(value: &Value) -> String {
    match value {
        Value::Array(_) => "an array".to_owned(),
        Value::Object(_) => "an object".to_owned(),
        Value::String(text) => format!("the string {:?}", excerpt(text)),
        scalar => scalar.to_string(),
    }
}

pub fn array_of<T: FromJson>(value: Value) -> Result<Vec<T>, Value> {
    Vec::<Value>::from_json(value)?.into_iter().map(T::from_json).collect()
}

macro_rules! from_variant {
    ($($type:ty: $variant:ident, $expected:literal;)*) => {$(
        impl FromJson for $type {
            const EXPECTED: &'static str = $expected;

            fn from_json(value: Value) -> Result<Self, Value> {
                if let Value::$variant(inner) = value { Ok(inner) } else { Err(value) }
            }
        }
    )*};
}

from_variant! {
    String: String, "a string";
    Vec<Value>: Array, "an array";
    Map<String, Value>: Object, "an object";
}

impl FromJson for Value {
    const EXPECTED: &'static str = "JSON";

    fn from_json(value: Value) -> Result<Self, Value> {
        Ok(value)
    }
}

impl FromJson for bool {
    const EXPECTED: &'static str = "true or false";

    fn from_json(value: Value) -> Result<Self, Value> {
        let number = || value.as_u64().filter(|&number| number <= 1).map(|number| number == 1);
        value.as_bool().or_else(number).ok_or(value)
    }
}

impl FromJson for f64 {
    const EXPECTED: &'static str = "a number";

    fn from_json(value: Value) -> Result<Self, Value> {
        value.as_f64().ok_or(value)
    }
}

impl FromJson for i64 {
    const EXPECTED: &'static str = "a 64-bit integer";

    /// Many languages write 1 as `1.0`.
    fn from_json(value: Value) -> Result<Self, Value> {
        let whole = || value.as_f64().filter(|number| number.fract() == 0.0 && number.abs() < i64::MAX as f64);
        value.as_i64().or_else(|| whole().map(|number| number as i64)).ok_or(value)
    }
}

impl FromJson for Vec<i64> {
    const EXPECTED: &'static str = "an array of token ids";

    fn from_json(value: Value) -> Result<Self, Value> {
        array_of(value)
    }
}
