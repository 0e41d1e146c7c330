import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.math.BigDecimal;
import java.nio.charset.StandardCharsets;
import java.sql.*;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.stream.Collectors;

/** Makes the JDBC calls of test_jdbc.py: a command on each line, with tabs between its words, and JSON in reply. */
public class JdbcBridge {
  private static final List<Connection> connections = new ArrayList<>();

  public static void main(String[] arguments) throws Exception {
    var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    var output = new PrintStream(System.out, true, StandardCharsets.UTF_8);
    for (String line; (line = input.readLine()) != null; ) {
      try {
        output.println("{\"value\":" + json(run(List.of(line.split("\t", -1)))) + "}");
      } catch (Exception failure) {
        Throwable cause = failure;
        while (cause.getCause() != null && !cause.getClass().getSimpleName().startsWith("Flight")) {
          cause = cause.getCause();
        }
        output.println("{\"error\":" + json(cause.toString()) + "}");
      }
    }
    System.exit(0);
  }

  private static Object run(List<String> words) throws Exception {
    String command = words.get(0);
    if (command.equals("connect")) {
      connections.add(DriverManager.getConnection(words.get(1)));
      return connections.size() - 1;
    }
    Connection connection = connections.get(Integer.parseInt(words.get(1)));
    List<String> rest = words.subList(2, words.size());
    switch (command) {
      case "close":
        connection.close();
        return null;
      case "getters":
        return failingGetters(connection.getMetaData());
      case "metadata":
        return metadata(connection.getMetaData(), rest);
      case "execute":
        try (Statement statement = connection.createStatement()) {
          return statement.execute(rest.get(0)) ? rows(statement.getResultSet()) : statement.getUpdateCount();
        }
      case "executeUpdate":
        try (Statement statement = connection.createStatement()) {
          return statement.executeUpdate(rest.get(0));
        }
      default:
        try (PreparedStatement statement = connection.prepareStatement(rest.get(0))) {
          return runPrepared(command, statement, rest.subList(1, rest.size()));
        }
    }
  }

  private static Object runPrepared(String command, PreparedStatement statement, List<String> values) throws Exception {
    int width = statement.getParameterMetaData().getParameterCount();
    List<Object> outcomes = new ArrayList<>();
    for (int start = 0; start == 0 || start < values.size(); start += Math.max(1, width)) {
      for (int at = 0; at < width; at++) {
        bind(statement, at + 1, values.get(start + at));
      }
      switch (command) {
        case "query" -> outcomes.add(rows(statement.executeQuery()));
        case "update" -> outcomes.add(statement.executeUpdate());
        case "run" -> outcomes.add(statement.execute());
        default -> statement.addBatch();
      }
    }
    return command.equals("batch") ? Arrays.stream(statement.executeBatch()).sum() : outcomes;
  }

  private static void bind(PreparedStatement statement, int at, String typed) throws SQLException {
    String[] parts = typed.split(":", 2);
    String text = parts[1];
    switch (parts[0]) {
      case "null" -> statement.setNull(at, Types.NULL);
      case "boolean" -> statement.setBoolean(at, Boolean.parseBoolean(text));
      case "int" -> statement.setInt(at, Integer.parseInt(text));
      case "long" -> statement.setLong(at, Long.parseLong(text));
      case "float" -> statement.setFloat(at, Float.parseFloat(text));
      case "double" -> statement.setDouble(at, Double.parseDouble(text));
      case "decimal" -> statement.setBigDecimal(at, new BigDecimal(text));
      case "bytes" -> statement.setBytes(at, text.getBytes(StandardCharsets.UTF_8));
      case "date" -> statement.setDate(at, Date.valueOf(text));
      case "time" -> statement.setTime(at, Time.valueOf(text));
      case "timestamp" -> statement.setTimestamp(at, Timestamp.valueOf(text));
      case "doubles" -> {
        Object[] numbers = Arrays.stream(text.split(",")).map(Double::valueOf).toArray();
        statement.setArray(at, statement.getConnection().createArrayOf("DOUBLE", numbers));
      }
      default -> statement.setString(at, text);
    }
  }

  /** Calls a method whose arguments are strings, or null where a word is empty or missing. */
  private static Object metadata(DatabaseMetaData data, List<String> words) throws Exception {
    for (Method method : DatabaseMetaData.class.getMethods()) {
      if (method.getName().equals(words.get(0)) && method.getParameterCount() == words.size() - 1) {
        Object[] given = words.stream().skip(1).map(word -> word.isEmpty() ? null : word).toArray();
        Object found = method.invoke(data, given);
        return found instanceof ResultSet results ? rows(results) : found;
      }
    }
    throw new NoSuchMethodException(words.get(0));
  }

  /** The number of getters with no arguments, and the names of those that throw. */
  private static List<Object> failingGetters(DatabaseMetaData data) throws Exception {
    List<Object> failed = new ArrayList<>();
    int count = 0;
    for (Method method : DatabaseMetaData.class.getMethods()) {
      if (method.getParameterCount() == 0) {
        count++;
        try {
          if (method.invoke(data) instanceof ResultSet results) {
            rows(results);
          }
        } catch (InvocationTargetException failure) {
          failed.add(method.getName() + ": " + failure.getCause());
        }
      }
    }
    return List.of(count, failed);
  }

  private static List<Object> rows(ResultSet results) throws SQLException {
    List<Object> rows = new ArrayList<>();
    try (results) {
      while (results.next()) {
        List<Object> row = new ArrayList<>();
        for (int at = 1; at <= results.getMetaData().getColumnCount(); at++) {
          Object value = results.getObject(at);
          row.add(value instanceof Array array ? Arrays.asList((Object[]) array.getArray()) : value);
        }
        rows.add(row);
      }
    }
    return rows;
  }

  private static String json(Object value) {
    if (value == null || value instanceof Number || value instanceof Boolean) {
      return String.valueOf(value);
    }
    if (value instanceof List<?> items) {
      return items.stream().map(JdbcBridge::json).collect(Collectors.joining(",", "[", "]"));
    }
    String text = value instanceof byte[] bytes ? new String(bytes, StandardCharsets.UTF_8) : value.toString();
    return text.chars().mapToObj(unit -> String.format("\\u%04x", unit)).collect(Collectors.joining("", "\"", "\""));
  }
}
