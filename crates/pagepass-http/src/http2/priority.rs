//! The `priority` field of RFC 9218.

/// How a client wants a response scheduled.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Priority {
    /// From 0, the most urgent, to 7.
    pub urgency: u8,
    /// Whether the response is of use in pieces, and so takes turns with its equals.
    pub incremental: bool,
}

impl Priority {
    /// For a request that says nothing. The RFC's default is not incremental, but a client that
    /// does not know the scheme would then wait for a download to end before it got anything else.
    pub(super) const UNSTATED: Self = Self { urgency: 3, incremental: true };

    /// What a `priority` field starts from.
    pub(super) const DEFAULT: Self = Self { urgency: 3, incremental: false };

    /// Applies a structured-field dictionary such as `u=1, i`. Members that are unknown, out of
    /// range or of the wrong type are ignored, as section 4 asks.
    pub(super) fn updated(self, field: &[u8]) -> Self {
        let mut priority = self;
        let (mut quoted, mut escaped) = (false, false);
        let members = field.split(|&byte| {
            quoted ^= byte == b'"' && !escaped;
            escaped = quoted && byte == b'\\' && !escaped;
            byte == b',' && !quoted
        });
        for member in members {
            let without_parameters = member.split(|&byte| byte == b';').next().unwrap_or_default();
            match without_parameters.trim_ascii() {
                [b'u', b'=', digit @ b'0'..=b'7'] => priority.urgency = digit - b'0',
                b"i" | b"i=?1" => priority.incremental = true,
                b"i=?0" => priority.incremental = false,
                _ => {}
            }
        }
        priority
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_members_count_and_the_rest_is_ignored() {
        for (field, urgency, incremental) in [
            ("", 3, false),
            ("u=0, i", 0, true),
            ("i=?1,u=7", 7, true),
            ("u=1, i, u=5, i=?0", 5, false),
            ("u=2;x=1, i;y", 2, true),
            ("u=8, i=1", 3, false),
            ("u=-1, u=1.5, u", 3, false),
            (r#"x="a\", u=0, i, b", u=6"#, 6, false),
        ] {
            assert_eq!(
                Priority::DEFAULT.updated(field.as_bytes()),
                Priority { urgency, incremental },
                "{field}"
            );
        }
    }
}
