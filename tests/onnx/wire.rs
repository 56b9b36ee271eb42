//! Protobuf's wire format as a tree, so that tests can write malformed messages.

use prost::encoding::{decode_varint, encode_varint};

#[derive(Clone, Default)]
pub struct Message(pub Vec<(u64, Field)>);

#[derive(Clone)]
pub enum Field {
    Int(i64),
    Float(f32),
    Bytes(Vec<u8>),
    Message(Message),
}

impl Message {
    pub fn with(self, tag: u64, field: impl Into<Field>) -> Self {
        self.with_each(tag, [field])
    }

    pub fn with_each(mut self, tag: u64, fields: impl IntoIterator<Item = impl Into<Field>>) -> Self {
        self.0.extend(fields.into_iter().map(|field| (tag, field.into())));
        self
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (tag, field) in &self.0 {
            let (wire_type, number, payload) = match field {
                Field::Int(value) => (0, Some(*value as u64), Vec::new()),
                Field::Float(value) => (5, None, value.to_le_bytes().to_vec()),
                Field::Bytes(payload) => (2, Some(payload.len() as u64), payload.clone()),
                Field::Message(message) => {
                    let payload = message.encode();
                    (2, Some(payload.len() as u64), payload)
                }
            };
            [tag << 3 | wire_type].into_iter().chain(number).for_each(|each| encode_varint(each, &mut bytes));
            bytes.extend_from_slice(&payload);
        }
        bytes
    }

    /// Decodes bytes as a nested message if they parse as one and are not text.
    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let mut fields = Vec::new();
        while !bytes.is_empty() {
            let key = decode_varint(&mut bytes).ok()?;
            let field = match key & 7 {
                0 => Field::Int(decode_varint(&mut bytes).ok()? as i64),
                5 => Field::Float(f32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?)),
                2 => {
                    let length = decode_varint(&mut bytes).ok()? as usize;
                    let payload = bytes.split_off(..length)?;
                    let nested = Self::decode(payload).filter(|_| !payload.iter().all(u8::is_ascii_graphic));
                    nested.map_or_else(|| Field::Bytes(payload.to_vec()), Field::Message)
                }
                _ => return None,
            };
            fields.push((Some(key >> 3).filter(|&tag| tag > 0)?, field));
        }
        Some(Self(fields))
    }
}

impl From<i64> for Field {
    fn from(value: i64) -> Self {
        Self::Int(value)
    }
}

impl From<f32> for Field {
    fn from(value: f32) -> Self {
        Self::Float(value)
    }
}

impl From<&str> for Field {
    fn from(text: &str) -> Self {
        Self::Bytes(text.into())
    }
}

impl From<Message> for Field {
    fn from(message: Message) -> Self {
        Self::Message(message)
    }
}
