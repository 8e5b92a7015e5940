<?xml version="1.0" encoding="UTF-8"?>
<!-- The JARs that Spark needs for Delta, s3a:// and Kafka. `make tools` copies them to .tools/jars.
     The exclusions are what pyspark ships, where a second version would clash. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>txstore</groupId>
  <artifactId>spark-jars</artifactId>
  <version>1</version>
  <packaging>pom</packaging>
  <dependencies>
    <dependency>
      <groupId>io.delta</groupId>
      <artifactId>delta-spark_4.2_2.13</artifactId>
      <version>4.4.1</version>
    </dependency>
    <dependency>
      <groupId>org.apache.hadoop</groupId>
      <artifactId>hadoop-aws</artifactId>
      <version>3.5.0</version>
    </dependency>
    <dependency>
      <groupId>org.apache.spark</groupId>
      <artifactId>spark-sql-kafka-0-10_2.13</artifactId>
      <version>4.2.0</version>
    </dependency>
  </dependencies>
  <build>
    <plugins>
      <plugin>
        <artifactId>maven-dependency-plugin</artifactId>
        <version>3.8.1</version>
        <configuration>
          <includeScope>runtime</includeScope>
          <excludeGroupIds>
            org.apache.logging.log4j,org.apache.parquet,org.roaringbitmap,org.scala-lang,org.slf4j
          </excludeGroupIds>
          <excludeArtifactIds>
            aircompressor,commons-logging,commons-pool,hadoop-client-api,hadoop-client-runtime,
            jackson-annotations,jackson-core,jackson-databind,jsr305,jts-core,lz4-java,snappy-java,
            spark-tags_2.13,zstd-jni
          </excludeArtifactIds>
        </configuration>
      </plugin>
    </plugins>
  </build>
</project>
