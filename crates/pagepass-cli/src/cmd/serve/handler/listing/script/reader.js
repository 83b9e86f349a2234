// Starts what every visitor gets.

import { onClick } from "./dom.js";
import { download } from "./download.js";
import { selection, startTable } from "./table.js";

startTable();
onClick("get-zip", () => download("zip", selection()));
onClick("get-tar", () => download("tar", selection()));
