//! Activities as protobuf `Struct`s, which is how grpcurl sends and shows them.

use std::fmt::Write;

use caseledger_shared::{
    json::{Json, Object, json_string},
    refusal::Result,
    require,
};
use prost_types::{ListValue, Struct, Value, value::Kind};

/// JSON text for the canonicaliser, which alone judges numbers and depth.
pub fn struct_to_json(object: &Struct) -> Result<String> {
    let mut text = String::with_capacity(1024);
    write_struct(object, &mut text)?;
    Ok(text)
}

fn write_struct(object: &Struct, out: &mut String) -> Result<()> {
    out.push('{');
    for (place, (name, value)) in object.fields.iter().enumerate() {
        out.extend([if place == 0 { "" } else { "," }, json_string(name).as_str(), ":"]);
        write_value(value, out)?;
    }
    out.push('}');
    Ok(())
}

fn write_value(value: &Value, out: &mut String) -> Result<()> {
    match &value.kind {
        None | Some(Kind::NullValue(_)) => out.push_str("null"),
        Some(Kind::BoolValue(value)) => _ = write!(out, "{value}"),
        Some(Kind::NumberValue(number)) => {
            require!(number.is_finite(), BadJson, "the activity holds the number {number}, which JSON cannot");
            out.push_str(ryu_js::Buffer::new().format_finite(*number));
        }
        Some(Kind::StringValue(text)) => out.push_str(json_string(text).as_str()),
        Some(Kind::StructValue(object)) => write_struct(object, out)?,
        Some(Kind::ListValue(list)) => {
            out.push('[');
            for (place, item) in list.values.iter().enumerate() {
                out.push_str(if place == 0 { "" } else { "," });
                write_value(item, out)?;
            }
            out.push(']');
        }
    }
    Ok(())
}

pub fn to_struct(object: &Object<'_>) -> Struct {
    Struct { fields: object.members().map(|(name, value)| (name.into_owned(), to_value(value))).collect() }
}

fn to_value(json: Json<'_>) -> Value {
    let kind = if let Some(text) = json.string() {
        Kind::StringValue(text.into_owned())
    } else if let Some(object) = json.object() {
        Kind::StructValue(to_struct(&object))
    } else if let Some(items) = json.array() {
        Kind::ListValue(ListValue { values: items.map(to_value).collect() })
    } else if let Ok(number) = json.text().parse() {
        Kind::NumberValue(number)
    } else {
        json.text().parse().map_or(Kind::NullValue(0), Kind::BoolValue)
    };
    Value { kind: Some(kind) }
}
